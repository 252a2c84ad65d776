"""From scores to a row's fields, for studies and for plain runs. Does not import torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from steer_eval.scoring.statistics import Estimate, Scores
from steer_eval.study.record import Row

FEWEST_EXAMPLES = 30
"""Below this a row is marked as too small: a rate's interval can then be wider than ±0.17."""


@dataclass(frozen=True)
class Measured:
    """A row, and its primary metric on each example, for paired comparisons."""

    row: Row
    examples: tuple[str, ...] = ()
    scores: Scores | None = None


def is_too_small(n: int, scores: Scores | None) -> bool:
    """A rate rests only on the examples that it counts, such as those that the judge gave a verdict on."""
    counted = n if scores is None or scores.tallies is None else int(scores.tallies[:, 1].sum())
    return counted < FEWEST_EXAMPLES


def number(value: float) -> float | None:
    """As records store it: None where it is undefined."""
    return value if math.isfinite(value) else None


def bounds(estimate: Estimate) -> dict[str, Any]:
    return {name: number(getattr(estimate, name)) for name in ("value", "low", "high")}


def answer_shares(values: Mapping[str, float]) -> dict[str, float]:
    shares = {key.partition(",")[0]: value for key, value in values.items() if key.startswith("share_")}
    return {name.removeprefix("share_"): value for name, value in shares.items() if math.isfinite(value)}
