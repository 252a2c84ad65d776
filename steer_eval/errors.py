"""The error raised for input that a user can put right."""

import difflib
from collections.abc import Collection, Iterable


class SteerEvalError(ValueError):
    """Says what was wrong, where, and what to do. The command line prints it without a traceback."""


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of an error message that names the nearest known word; empty if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def nearest_or_all(name: object, known: Collection[str]) -> str:
    """`did_you_mean`, or every known word if none is near."""
    return did_you_mean(str(name), known) or f"; known: {', '.join(known)}"


def refuse_misspelt(what: str, given: Iterable[object], known: Collection[str]) -> None:
    """For keys that stand among others' own. A near miss would silently give way to a default."""
    for key in given:
        if key not in known and (hint := did_you_mean(str(key).lower(), known, cutoff=0.8)):
            raise SteerEvalError(f"{what} {key!r}{hint}")
