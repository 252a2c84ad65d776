"""Output folders: one run at a time, and nothing read before it is whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from steer_eval.errors import SteerEvalError

DRAFT = ".unfinished"
"""Where `find` and `train-sae` write. It is there until the last of their output is in place."""


@contextmanager
def exclusively(folder: Path, name: str) -> Iterator[None]:
    """Hold the lock file `name` in `folder`. The system frees it however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / name)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise SteerEvalError(
            f"another run is using {folder}; wait for it, or name another --output"
        ) from None
    try:
        yield
    finally:
        lock.release()


def require_finished(folder: Path) -> None:
    if (folder / DRAFT).is_dir():
        raise SteerEvalError(
            f"{folder} is unfinished; wait for the command that writes it, or run that again"
        )
