"""Folders that hold one run's output and nothing else."""

import json
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from steer_eval.discover.options import FindOptions
from steer_eval.errors import SteerEvalError
from steer_eval.userfiles import write_atomic

if TYPE_CHECKING:
    from steer_eval.steering.steering import Steering

SCORES = "scores.json"


def require_new(output: Path) -> Path:
    """The absolute path, unless something is there already."""
    folder = output.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SteerEvalError(f"{output} already exists and is not an empty folder; name another output")
    return folder


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """A draft folder whose contents appear in `output` only if the block finishes."""
    folder = require_new(output)
    made = not folder.exists()
    # Inside the folder, which may be a mount point. That also makes a second run refuse it.
    draft = folder / f".unfinished-{uuid.uuid4().hex[:8]}"
    draft.mkdir(parents=True)
    try:
        yield draft
    except BaseException:
        shutil.rmtree(draft)
        if made and not any(folder.iterdir()):
            folder.rmdir()
        raise
    for path in list(draft.iterdir()):
        path.rename(folder / path.name)
    draft.rmdir()


def write_found(steerings: Sequence["Steering"], options: FindOptions, folder: Path) -> None:
    """`NAME.safetensors` for each steering, and their provenance, with layers and scores, in one file."""
    rows = [{"file": f"{steering.name}.safetensors", **steering.provenance} for steering in steerings]
    for steering, row in zip(steerings, rows, strict=True):
        steering.save(folder / row["file"])
    summary = {"format": 1, "options": options.model_dump(mode="json"), "steerings": rows}
    write_atomic(folder / SCORES, json.dumps(summary, indent=2, ensure_ascii=False))
