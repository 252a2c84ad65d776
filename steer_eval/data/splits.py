"""The `split` setting, and a seeded partition for data that comes without one."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from steer_eval.errors import SteerEvalError, did_you_mean

SPLITS = ("train", "validation", "test")
DEFAULT_SPLIT = "test"
SHARES: Mapping[str, float] = {"train": 0.6, "validation": 0.15, "test": 0.25}


def check_split(split: object, allowed: Sequence[str] = SPLITS) -> str:
    if split not in allowed:
        raise SteerEvalError(
            f"split {split!r} is not one of {', '.join(allowed)}{did_you_mean(str(split), allowed)}"
        )
    return str(split)


def partition(
    groups: Sequence[Hashable], shares: Mapping[str, float] = SHARES, seed: int = 0
) -> tuple[str, ...]:
    """The split of each row, given each row's group (strings, numbers or tuples of them).

    Rows of one group stay together. The result depends neither on the order of the rows nor on
    any library's random numbers, so it is the same on every machine.
    """
    sizes = Counter(groups)
    rows_per_share = len(groups) / sum(shares.values())
    splits = iter(shares)
    split = next(splits)
    end, filled = shares[split] * rows_per_share, 0
    assigned = {}
    for group in sorted(sizes, key=lambda group: hashlib.sha256(f"{seed}:{group}".encode()).digest()):
        while filled + sizes[group] / 2 > end:
            split = next(splits)
            end += shares[split] * rows_per_share
        assigned[group] = split
        filled += sizes[group]
    return tuple(assigned[group] for group in groups)
