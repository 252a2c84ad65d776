"""Decoding modes that the engine lacks: at any batch size, what `hf` gives one request at a time."""

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from steer_eval import SteeredHF
from tests.models import tiny_model, tiny_tokenizer
from tests.user_tasks import WORDS

PROMPTS = [" ".join(WORDS[start:end]) for start, end in ((0, 1), (1, 4), (2, 4), (3, 8), (7, 8))]


@pytest.mark.parametrize(
    ("checkpoint", "settings"),
    [
        ({}, {"num_beams": 5, "until": ["0"], "max_gen_toks": 16}),
        ({"num_beams": 5}, {"until": ["0"], "max_gen_toks": 16}),
        ({}, {"max_length": 40, "max_gen_toks": 4}),
        ({}, {"min_new_tokens": 3, "max_gen_toks": 6}),
    ],
)
def test_the_default_batch_size_gives_what_hf_gives_row_by_row(checkpoint, settings):
    model, tokenizer = tiny_model("llama"), tiny_tokenizer()
    model.generation_config.update(**checkpoint)
    instances = [Instance("generate_until", {}, (prompt, settings), 0) for prompt in PROMPTS]
    expected = HFLM(model, tokenizer=tokenizer, batch_size=1).generate_until(instances)
    assert SteeredHF(model, tokenizer=tokenizer).generate_until(instances) == expected
