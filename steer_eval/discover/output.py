"""Folders that hold one run's output and nothing else."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from steer_eval.errors import SteerEvalError

PARTS = ".unfinished.parts"
_LOCK, _DRAFT, _FINISHED = ".unfinished.lock", ".unfinished", ".finished"


def require_new(output: Path) -> Path:
    """The absolute path, unless something is there already. What a killed run left does not count."""
    folder = output.expanduser().resolve()
    if (folder / _FINISHED).is_dir():
        _publish(folder)
    if folder.exists() and (
        not folder.is_dir() or {path.name for path in folder.iterdir()} - {_LOCK, _DRAFT, PARTS}
    ):
        raise SteerEvalError(f"{output} already exists and is not an empty folder; name another output")
    return folder


@contextmanager
def new_folder(output: Path) -> Iterator[tuple[Path, Path]]:
    """A draft folder whose contents appear in `output` if the block finishes, and one that stays if not."""
    folder = require_new(output)
    made = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    # Inside the folder, which may be a mount point. The system frees the lock however the process ends.
    lock, draft = FileLock(folder / _LOCK), folder / _DRAFT
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise SteerEvalError(f"another run is using {output}; name another output") from None
    try:
        require_new(output)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        yield draft, folder / PARTS
        draft.rename(folder / _FINISHED)
        _publish(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        (folder / _LOCK).unlink(missing_ok=True)
        lock.release()
        if made:
            with suppress(OSError):
                folder.rmdir()


def _publish(folder: Path) -> None:
    """If this is cut short, the next run finishes it."""
    shutil.rmtree(folder / PARTS, ignore_errors=True)
    for path in list((folder / _FINISHED).iterdir()):
        path.rename(folder / path.name)
    (folder / _FINISHED).rmdir()
