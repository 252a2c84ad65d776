"""What a report holds: rows, and the folders that they came from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from steer_eval.study.record import Candidate, FeatureScore, Interval, Row, Tuning

Item = TypeVar("Item")
Key = TypeVar("Key")


@dataclass(frozen=True, eq=False)
class Entry:
    row: Row
    samples: Path | None
    facts: Mapping[str, str]
    """Versions, seeds and the like, by label."""


@dataclass(frozen=True, eq=False)
class Source:
    """A study, or a folder of separate runs."""

    name: str
    folder: Path
    is_study: bool
    entries: tuple[Entry, ...]
    facts: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    feature_scores: tuple[FeatureScore, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    tunings: tuple[Tuning, ...] = ()
    has_default_objectives: bool = True
    """Whether every tuning maximised its task's default objective."""

    @property
    def rows(self) -> list[Row]:
        return [entry.row for entry in self.entries]


def score(row: Row, key: str | None = None) -> Interval:
    """The row's primary metric, or another."""
    return row.metrics.get(key or row.primary_metric) or Interval(value=None)


def unscored_share(row: Row) -> float:
    """Of its answers, those on which a judge or formatter gave no verdict."""
    return max((each.value or 0 for key, each in row.metrics.items() if "_missing_rate" in key), default=0)


def is_steered(row: Row) -> bool:
    return row.method not in ("none", "prompt")


def is_control(row: Row) -> bool:
    """Another model's score gives scale. It says nothing on whether the steering means anything."""
    return row.control and row.method != "reference"


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """In order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
