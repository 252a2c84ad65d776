import pytest

from steer_eval.redaction import without_secrets


@pytest.mark.parametrize(
    "name", ["token", "use_auth_token", "hf_token", "api_key", "OPENAI_API_KEY", "password", "header"]
)
def test_a_credential_is_left_out_at_any_depth(name):
    assert without_secrets({name: "s", "more": [{name: "s", "a": 1}]}) == {"more": [{"a": 1}]}


def test_settings_with_similar_names_stay():
    settings = {"tokenizer": "t", "add_bos_token": True, "think_end_token": "</think>", "key_env": "NAME"}
    assert without_secrets(settings) == settings


def test_a_url_loses_its_password_and_query():
    assert without_secrets("https://me:p@ss@example.org:8/v1?key=s") == "https://example.org:8/v1"
