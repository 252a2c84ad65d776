"""Choose each row's next token from draws that belong to its request, whatever else is in the batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper

from steer_eval.engine.limits import rows_in_cache
from steer_eval.engine.requests import Decoding

_BLOCK = 256
NOT_FINITE = -1
"""Takes the place of a token where the logits overflowed."""


class Sampler:
    """Picks a block of the vocabulary, then a token in it, each by the Gumbel-max trick.

    That is exact sampling for a few hundred draws a step. Unlike inverting a cumulative sum, it gives the
    same token when the logits differ by rounding, as they do between batch sizes.
    """

    def __init__(self, decoding: Decoding) -> None:
        self.decoding = decoding
        self._streams: dict[int, np.random.Generator] = {}

    def __call__(self, logits: Tensor, history: Tensor, seeds: Sequence[int]) -> Tensor:
        """One step for all rows: from logits [rows, vocabulary] and the tokens so far to a token each."""
        history = history.to(logits.device)
        noise = self._noise(seeds, -(-logits.shape[1] // _BLOCK)).to(logits.device)
        step = rows_in_cache(logits)
        parts = zip(logits.split(step), history.split(step), noise.split(step), strict=True)
        return torch.cat([self._choose(*part) for part in parts])

    def _noise(self, seeds: Sequence[int], blocks: int) -> Tensor:
        if not self.decoding.temperature:
            return torch.empty(len(seeds), 0)
        draws = {}
        for seed in set(seeds):
            if seed not in self._streams:
                self._streams[seed] = np.random.default_rng(seed)
            draws[seed] = self._streams[seed].standard_exponential(blocks + _BLOCK)
        return torch.from_numpy(np.stack([draws[seed] for seed in seeds])).float().clamp_min(1e-30)

    def _choose(self, scores: Tensor, history: Tensor, noise: Tensor) -> Tensor:
        decoding, rows = self.decoding, torch.arange(len(scores), device=scores.device)
        if decoding.repetition_penalty != 1:
            scores = RepetitionPenaltyLogitsProcessor(decoding.repetition_penalty)(history, scores.float())
        if decoding.temperature:
            blocks = _in_blocks(
                self._filtered(scores.float() / decoding.temperature, history).softmax(-1), 0.0
            )
            best, block = (blocks.sum(-1) / noise[:, _BLOCK:]).max(-1)
            tokens = block * _BLOCK + (blocks[rows, block] / noise[:, :_BLOCK]).argmax(-1)
        else:
            best, tokens = likeliest(scores)
        return tokens.where(best.isfinite(), NOT_FINITE)

    def _filtered(self, scores: Tensor, history: Tensor) -> Tensor:
        if self.decoding.top_k:
            scores = TopKLogitsWarper(self.decoding.top_k)(history, scores)
        if self.decoding.top_p < 1:
            probabilities = scores.softmax(-1)
            scores = scores.masked_fill(
                probabilities < _nucleus_floor(probabilities, self.decoding.top_p), -torch.inf
            )
        if self.decoding.min_p:
            scores = MinPLogitsWarper(self.decoding.min_p)(history, scores)
        return scores


def likeliest(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's highest score, and the first token that has it."""
    # Two steps, because `amax` is vectorised on a CPU and `argmax` is not.
    blocks = _in_blocks(scores, -torch.inf)
    best, block = blocks.amax(-1).max(-1)
    return best, block * _BLOCK + blocks[torch.arange(len(blocks), device=blocks.device), block].argmax(-1)


def _in_blocks(scores: Tensor, filler: float) -> Tensor:
    missing = -scores.shape[1] % _BLOCK
    return (pad(scores, (0, missing), value=filler) if missing else scores).unflatten(1, (-1, _BLOCK))


def _nucleus_floor(probabilities: Tensor, top_p: float, k: int = 64) -> Tensor:
    """The least probability among the fewest tokens that hold `top_p`; only flat rows are sorted whole."""
    k = min(k, probabilities.shape[1])
    top = probabilities.topk(k).values
    short = (top.cumsum(-1) < top_p).sum(-1, keepdim=True)
    floor = top.gather(1, short.clamp_max(k - 1))
    flat = short[:, 0] == k
    if k < probabilities.shape[1] and flat.any():
        floor[flat] = _nucleus_floor(probabilities[flat], top_p, 32 * k)
    return floor
