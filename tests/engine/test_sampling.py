import pytest
import torch
from scipy import stats
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from steer_eval.engine.requests import Decoding
from steer_eval.engine.sampling import Sampler
from steer_eval.engine.stopping import Stopper
from tests.models import tiny_tokenizer

DRAWS = 6000


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"top_k": 20}, [TopKLogitsWarper(20)]),
        ({"top_p": 0.5}, [TopPLogitsWarper(0.5)]),
        ({"top_p": 0.97}, [TopPLogitsWarper(0.97)]),
        (
            {"top_k": 90, "top_p": 0.9, "min_p": 0.05},
            [TopKLogitsWarper(90), TopPLogitsWarper(0.9), MinPLogitsWarper(0.05)],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_samples(settings, warpers):
    logits = torch.randn(1, 700, generator=torch.Generator().manual_seed(0)) * 1.2
    history, scores = logits.topk(3).indices, logits.clone()
    for step in (RepetitionPenaltyLogitsProcessor(1.3), TemperatureLogitsWarper(0.8), *warpers):
        scores = step(history, scores)
    expected = scores[0].double().softmax(-1) * DRAWS

    sampler = Sampler(Decoding(1, temperature=0.8, repetition_penalty=1.3, **settings))
    seen = sampler(logits.expand(DRAWS, -1), history.expand(DRAWS, -1), range(DRAWS)).bincount(minlength=700)
    assert seen[expected == 0].sum() == 0
    common = expected >= 8
    rest = [[counts[~common].sum()] if expected[~common].any() else [] for counts in (seen, expected)]
    assert stats.chisquare([*seen[common], *rest[0]], [*expected[common], *rest[1]]).pvalue > 1e-3


def test_rounding_noise_does_not_change_a_draw():
    logits = torch.randn(500, 20_000, generator=torch.Generator().manual_seed(0))
    noise = 1e-5 * torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    history = torch.zeros(500, 1, dtype=torch.long)
    a, b = (
        Sampler(Decoding(1, temperature=1.0))(each, history, range(500)) for each in (logits, logits + noise)
    )
    assert a.equal(b)


@pytest.mark.parametrize("stop", ["\n\n", "。", "cd ", "</s>"])
def test_a_row_ends_at_the_token_that_completes_a_stop_string(stop):
    tokenizer = tiny_tokenizer(add_bos=False)
    tokens = tokenizer.encode(f"ab\n日本c{stop}more")
    stopper = Stopper(Decoding(100, stop=("", stop)), tokenizer)
    length = next(n for n in range(1, len(tokens)) if stopper(tokens[:n]))
    assert tokenizer.decode(tokens[:length]) == f"ab\n日本c{stop}"
