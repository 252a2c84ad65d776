"""Average precision of very many units at once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# A chunk's working arrays then stay in the processor's cache.
_CHUNK_VALUES = 48_000
# Widening float32 to float64 leaves this many low bits zero.
_SPARE_BITS = 29


def _run_ends(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each entry of sorted rows, the flat index of the last equal entry in its row."""
    continues = np.zeros(rows.shape, dtype=bool)
    np.equal(rows[:, :-1], rows[:, 1:], out=continues[:, :-1])
    ends = np.arange(rows.size)
    tied = np.flatnonzero(continues)
    last = np.flatnonzero(~continues.ravel()[tied + 1])
    ends[tied] = np.repeat(tied[last] + 1, np.diff(last, prepend=-1))
    return ends


def average_precision(
    responses: NDArray[np.float32], labels: NDArray[np.int64], targets: Sequence[int]
) -> NDArray[np.float64]:
    """`[target, unit]`: how well each unit's response ranks the texts of a target label above the rest.

    `responses` is `[text, unit]` and finite. `labels` holds a number from 0 to 255 for each text, and
    each target occurs in it. Equal responses share one threshold, as in scikit-learn.
    """
    texts, units = responses.shape
    result = np.empty((len(targets), units))
    step = max(1, _CHUNK_VALUES // texts)
    buffer = np.empty((step, texts))
    for start in range(0, units, step):
        keys = buffer[: units - start]
        # Subtracting from zero puts the highest first and merges -0.0 with 0.0.
        keys[:] = np.subtract(0, responses[:, start : start + step], dtype=np.float32).T
        # The label rides in the spare bits: one plain sort, far quicker than argsort, serves every target.
        bits = keys.view(np.int64)
        bits |= labels
        keys.sort()
        ranked_labels = bits.astype(np.uint8)
        bits >>= _SPARE_BITS
        thresholds = _run_ends(bits)
        row = np.arange(len(keys))[:, None]
        for slot, target in enumerate(targets):
            reached = thresholds[np.flatnonzero(ranked_labels == target)].reshape(len(keys), -1)
            hits = _run_ends(reached).reshape(reached.shape) - (row * reached.shape[1] - 1)
            result[slot, start : start + step] = (hits / (reached - (row * texts - 1))).mean(axis=1)
    return result
