"""The error raised for input that a user can put right."""

import difflib
from collections.abc import Iterable


class SteerEvalError(ValueError):
    """Says what was wrong, where, and what to do. The command line prints it without a traceback."""


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of an error message that names the nearest known word; empty if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
