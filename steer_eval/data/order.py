"""A fixed shuffle, so that the first examples of a split stand for all of it."""

import hashlib
from collections.abc import Iterable
from typing import Protocol, TypeVar


class Identified(Protocol):
    @property
    def example_id(self) -> str: ...


Example = TypeVar("Example", bound=Identified)


def shuffled(examples: Iterable[Example]) -> list[Example]:
    """By a hash of each id, and so the same on every machine."""
    return sorted(examples, key=lambda example: hashlib.sha256(example.example_id.encode()).digest())
