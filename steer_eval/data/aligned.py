"""Text files whose lines are translations of each other."""

from collections.abc import Mapping
from pathlib import Path

from steer_eval.errors import SteerEvalError
from steer_eval.userfiles import read_text


def read_aligned(files: Mapping[str, Path]) -> tuple[dict[str, str], ...]:
    """A row for each line, keyed like `files`. Files that may have slipped against each other are refused."""
    # Not splitlines(), which also breaks at U+2028, U+0085 and form feeds inside a sentence.
    lines = {key: read_text(path).rstrip().split("\n") for key, path in files.items()}
    for key, path in files.items():
        if lines[key] == [""]:
            raise SteerEvalError(f"{path} is empty")
    if len({len(column) for column in lines.values()}) > 1:
        counts = ", ".join(f"{path} has {len(lines[key])}" for key, path in files.items())
        raise SteerEvalError(f"parallel files need the same number of lines, but {counts}")
    rows = tuple(
        {key: text.strip() for key, text in zip(lines, row, strict=True)}
        for row in zip(*lines.values(), strict=True)
    )
    for number, row in enumerate(rows, 1):
        if any(row.values()) and (blank := [key for key, text in row.items() if not text]):
            raise SteerEvalError(
                f"line {number} of {files[blank[0]]} is blank but has text in another language, "
                "so the files may be out of step. Fill it in, or remove that line from every file"
            )
    return rows
