"""How much more a feature, or a dimension of the residual stream, responds to one language."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from steer_eval.discover.activations import Activations
from steer_eval.discover.options import Pooling
from steer_eval.errors import SteerEvalError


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
    busy = values.count_nonzero(0) * 2 >= len(values)
    ranked = values[:, busy].sort(0).values
    medians = values.new_zeros(values.shape[1])
    medians[busy] = (ranked[len(values) // 2] + ranked[(len(values) - 1) // 2]) / 2
    return medians


def group_means(
    activations: Activations,
    site: str,
    labels: Sequence[int],
    encode: Callable[[Tensor], Tensor],
    poolings: Sequence[Pooling],
) -> dict[Pooling, Tensor]:
    """For each pooling, `[group, feature]`: the mean over a group's texts of their pooled encodings."""
    counts = torch.zeros(max(labels) + 1, 1)
    sums: dict[Pooling, Tensor] = {}
    for batch in activations.tokens(site):
        encoded = encode(torch.cat(list(batch.values()))).split([len(rows) for rows in batch.values()])
        groups = torch.tensor([labels[text] for text in batch])
        counts.index_add_(0, groups, torch.ones(len(batch), 1))
        for pooling in poolings:
            pooled = torch.stack([pool(values, pooling) for values in encoded]).cpu().double()
            total = sums.setdefault(pooling, pooled.new_zeros(len(counts), pooled.shape[1]))
            total.index_add_(0, groups, pooled)
    if not counts.all():
        raise SteerEvalError(f"{site}: one language or file has only tokens of huge norm; use longer texts")
    return {pooling: (total / counts).float() for pooling, total in sums.items()}
