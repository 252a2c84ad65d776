"""Which candidates are still worth running after some of the examples."""

import bisect

import numpy as np

_FIRST_ROUND = 4
_SIMULATIONS = 2000
_TOLERANCE = 0.05
"""What one round's dropping may be expected to cost, in standard errors of a score on all examples."""


def round_sizes(total: int) -> list[int]:
    """How many examples have been seen after each round: twice as many each time, ending with all."""
    sizes = [total]
    while (half := -(-sizes[0] // 2)) >= _FIRST_ROUND and len(sizes) < 6:
        sizes.insert(0, half)
    return sizes


def survivors(scores: np.ndarray, total: int, keep: int = 1) -> list[int]:
    """The rows of `scores` [candidates, examples so far] that could still matter after `total` examples.

    Simulates the rest of the race, and keeps the fewest leaders among which the best `keep` are expected
    to be nearly as good as the best `keep` of all. Equal scores stay or go together.
    """
    count, seen = scores.shape
    means, noise = scores.mean(axis=1), _noise(scores)
    if count <= keep or noise == 0:
        return list(range(count))

    # Normal-normal shrinkage: a lucky start counts for less where the candidates hardly differ.
    spread = max(means.var(ddof=1) - noise / seen, noise / seen)
    trust = spread / (spread + noise / seen)
    left = total - seen
    expected = means.mean() + trust * (means - means.mean())
    deviation = np.sqrt(trust * noise / seen + noise / left)
    rest = np.random.default_rng(0).normal(expected, deviation, (_SIMULATIONS, count))
    finals = (seen * means + left * rest) / total

    order = np.argsort(-means, kind="stable")

    def best_among(leaders: int) -> float:
        return float(np.partition(finals[:, order[:leaders]], -keep)[:, -keep:].mean())

    enough = best_among(count) - _TOLERANCE * np.sqrt(noise / total)
    leaders = bisect.bisect_left(range(count), enough, lo=keep, key=best_among)
    return np.flatnonzero(means >= means[order[leaders - 1]]).tolist()


def _noise(scores: np.ndarray) -> float:
    """The variance of one score around its candidate's mean, less what the examples' difficulty explains."""
    varying = scores[np.ptp(scores, axis=1) > 0]
    if not len(varying):
        return float(scores.var())
    alone = float(varying.var(axis=1, ddof=1).mean())
    if len(varying) < 4:
        return alone
    shared = (
        float((varying - varying.mean(axis=0)).var(axis=1, ddof=1).mean()) * len(varying) / (len(varying) - 1)
    )
    # A few examples on which all agree do not show that they always will.
    return min(alone, max(shared, alone / scores.shape[1]))
