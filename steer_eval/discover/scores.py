"""How much more a feature, or a dimension of the residual stream, responds to one language."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steer_eval.discover.options import Pooling
from steer_eval.errors import SteerEvalError
from steer_eval.sae.encoder import Encoder


def difference_score(means: Tensor, target: int, others: Sequence[int]) -> Tensor:
    """Equation 1 of Zwirner et al., from `[language, feature]` means over sentences.

    The equation is linear, so the mean over sentences can be taken first. With English as the only other
    language it is the contrast of Chou et al. (2025).
    """
    return means[target] - means[list(others)].mean(0)


def pool(values: Tensor, pooling: Pooling) -> Tensor:
    """`[token, feature]` to `[feature]`. The median of an even count is the mean of the middle two."""
    if pooling == "mean":
        return values.mean(0)
    # Few features are active on half of the tokens, and only those need sorting.
    busy = values.sign().abs_().sum(0) * 2 >= len(values)
    ranked = values[:, busy].sort(0).values
    medians = values.new_zeros(values.shape[1])
    medians[busy] = (ranked[len(values) // 2] + ranked[(len(values) - 1) // 2]) / 2
    return medians


@dataclass(frozen=True)
class GroupSums:
    """Over some of a corpus's texts."""

    counts: Tensor
    """`[group, 1]`"""
    sums: dict[Pooling, Tensor]
    """`[group, feature]` in float64, so that the order of adding does not show in float32."""


def group_sums(
    batches: Iterable[dict[int, Tensor]],
    labels: Sequence[int],
    group_count: int,
    encoder: Encoder | None,
    poolings: Sequence[Pooling],
) -> GroupSums:
    """The sum over each group's texts of their pooled features or, with no encoder, activations."""
    counts = torch.zeros(group_count, 1)
    sums: dict[Pooling, Tensor] = {}
    encode = encoder.encode if encoder else Tensor.float
    for batch in batches:
        encoded = encode(torch.cat(list(batch.values()))).split([len(rows) for rows in batch.values()])
        groups = torch.tensor([labels[text] for text in batch])
        counts.index_add_(0, groups, torch.ones(len(batch), 1))
        for pooling in poolings:
            pooled = torch.stack([pool(values, pooling) for values in encoded]).cpu().double()
            total = sums.setdefault(pooling, pooled.new_zeros(len(counts), pooled.shape[1]))
            total.index_add_(0, groups, pooled)
    return GroupSums(counts, sums)


def group_means(parts: Sequence[GroupSums], site: str) -> dict[Pooling, Tensor]:
    """For each pooling, `[group, feature]`: the mean over all parts' texts of a group."""
    parts = [part for part in parts if part.sums]
    if not parts or not (counts := torch.stack([part.counts for part in parts]).sum(0)).all():
        raise SteerEvalError(f"{site}: one language or file has only tokens of huge norm; use longer texts")
    return {
        pooling: (torch.stack([part.sums[pooling] for part in parts]).sum(0) / counts).float()
        for pooling in parts[0].sums
    }
