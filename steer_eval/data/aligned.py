"""Text files whose lines are translations of each other."""

from collections.abc import Mapping
from pathlib import Path

from steer_eval.errors import SteerEvalError
from steer_eval.userfiles import read_lines


def read_aligned(files: Mapping[str, Path]) -> tuple[dict[str, str], ...]:
    """A row, keyed like `files`, for each line with text. Files that may be out of step are refused."""
    lines = {key: read_lines(path) for key, path in files.items()}
    for key, path in files.items():
        while lines[key] and not lines[key][-1].strip():
            lines[key].pop()
        if not lines[key]:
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
    return tuple(row for row in rows if any(row.values()))
