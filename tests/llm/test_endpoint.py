import pytest

from steer_eval.errors import SteerEvalError
from steer_eval.llm.endpoint import OPENAI_URL, resolve_endpoint
from steer_eval.llm.options import ChatOptions

pytestmark = pytest.mark.usefixtures("isolated_chat")
ELSEWHERE = "https://llm.example/v1"


def test_openai_needs_its_key(monkeypatch):
    with pytest.raises(SteerEvalError, match="OPENAI_API_KEY"):
        resolve_endpoint("gpt-4.1-mini")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret\n")
    endpoint = resolve_endpoint("gpt-4.1-mini")
    assert (endpoint.url, endpoint.key) == (OPENAI_URL, "sk-secret")
    assert "secret" not in f"{endpoint} {endpoint!r}"


def test_each_server_gets_only_its_own_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    assert resolve_endpoint("m", ELSEWHERE).key == ""
    assert resolve_endpoint("m", "https://api.openai.com.example/v1").key == ""
    assert resolve_endpoint("m", ELSEWHERE, "OPENAI_API_KEY").key == "for-openai"
    monkeypatch.setenv("STEER_EVAL_API_KEY", "for-others")
    assert resolve_endpoint("m", ELSEWHERE).key == "for-others"
    assert resolve_endpoint("m", OPENAI_URL + "/").key == "for-openai"


def test_the_openai_packages_own_base_url_is_the_default(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-the-gateway")
    monkeypatch.setenv("OPENAI_BASE_URL", ELSEWHERE + "/")
    endpoint = resolve_endpoint("m")
    assert (endpoint.url, endpoint.key) == (ELSEWHERE, "for-the-gateway")


def test_a_key_crosses_the_network_unencrypted_only_when_named(monkeypatch):
    monkeypatch.setenv("STEER_EVAL_API_KEY", "secret")
    with pytest.raises(SteerEvalError, match="not encrypted"):
        resolve_endpoint("m", "http://llm.example/v1")
    assert resolve_endpoint("m", "http://llm.example/v1", "STEER_EVAL_API_KEY").key == "secret"
    assert resolve_endpoint("m", "http://[::1]:8000/v1").key == "secret"


@pytest.mark.parametrize(
    "url, key_env",
    [
        ("https://me:secret@llm.example/v1", None),
        ("https://secret@llm.example/v1", None),
        ("me:secret@llm.example/v1", None),
        ("https://llm.example/v1?key=secret", None),
        ("https://llm.example:secret/v1", None),
        ("secret", None),
        (ELSEWHERE, "sk-secret"),
    ],
)
def test_a_misplaced_secret_is_refused_and_not_repeated(url, key_env):
    with pytest.raises(SteerEvalError) as caught:
        resolve_endpoint("m", url, key_env)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("url", [f" {ELSEWHERE}/ ", f"{ELSEWHERE}/chat/completions"])
def test_a_pasted_url_is_the_same_endpoint(url):
    assert resolve_endpoint("m", url) == resolve_endpoint("m", ELSEWHERE)


def test_options_become_task_settings():
    options = ChatOptions(model="m", url=ELSEWHERE)
    assert options.as_metadata("judge") == {"judge": "m", "judge_url": ELSEWHERE}
