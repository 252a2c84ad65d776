"""A fixed shuffle, so that the first examples of a split stand for all of it."""

import hashlib
from collections.abc import Iterable
from typing import Protocol, TypeVar


class Identified(Protocol):
    @property
    def example_id(self) -> str: ...


Example = TypeVar("Example", bound=Identified)


def shuffled(examples: Iterable[Example]) -> list[Example]:
    return sorted(examples, key=lambda example: place(example.example_id))


def place(name: str) -> bytes:
    """The shuffle's sort key: a hash, and so the same on every machine, whichever others are present."""
    return hashlib.sha256(name.encode()).digest()
