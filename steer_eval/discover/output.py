"""Folders that hold one run's output and nothing else."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from steer_eval.errors import SteerEvalError
from steer_eval.folders import DRAFT, exclusively
from steer_eval.userfiles import write_atomic

PARTS = f"{DRAFT}.parts"
_LOCK = f"{DRAFT}.lock"
_MOVING = f"{DRAFT}/.moving.json"


def require_new(output: Path) -> Path:
    """The absolute path, unless something is there already. What a killed run left does not count."""
    folder = output.expanduser().resolve()
    if folder.exists() and (
        not folder.is_dir()
        or {path.name for path in folder.iterdir()} - {_LOCK, DRAFT, PARTS, *_moving(folder)}
    ):
        raise SteerEvalError(f"{output} already exists and is not an empty folder; name another output")
    return folder


@contextmanager
def new_folder(output: Path) -> Iterator[tuple[Path, Path]]:
    """A draft folder whose contents appear in `output` if the block finishes, and one that stays if not."""
    folder = require_new(output)
    with ExitStack() as undo:
        if not folder.exists():
            undo.callback(_remove_if_empty, folder)
        # All of this is inside the folder, which may be a mount point.
        undo.enter_context(exclusively(folder, _LOCK))
        undo.callback((folder / _LOCK).unlink, missing_ok=True)
        require_new(output)
        _discard(folder)
        undo.callback(_discard, folder)
        (draft := folder / DRAFT).mkdir()
        yield draft, folder / PARTS

        names = [path.name for path in draft.iterdir()]
        write_atomic(folder / _MOVING, json.dumps(names))
        for name in names:
            (draft / name).rename(folder / name)
        # One step, after which the output counts as finished.
        (folder / PARTS).mkdir(exist_ok=True)
        draft.rename(folder / PARTS / DRAFT)
        shutil.rmtree(folder / PARTS)


def _moving(folder: Path) -> list[str]:
    """What a run was putting in place when it was cut short."""
    return json.loads((folder / _MOVING).read_bytes()) if (folder / _MOVING).exists() else []


def _discard(folder: Path) -> None:
    """The finished parts stay, so a rerun soon has all this again."""
    for path in set(folder.iterdir()) & {folder / name for name in _moving(folder)}:
        path.rename(folder / DRAFT / path.name)
    shutil.rmtree(folder / DRAFT, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
