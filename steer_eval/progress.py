"""How library code reports progress without knowing who shows it."""

from collections.abc import Callable

OnProgress = Callable[[str, int, int], None]
"""Called with a step's name, the units done and the units in all; first with none done."""


def silent(step: str, done: int, total: int) -> None:
    """Report to nobody."""
