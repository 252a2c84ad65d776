"""Keep the exported figures and tables in a folder in step with its report."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, StringConstraints, ValidationError

from steer_eval.errors import SteerEvalError
from steer_eval.study.folder import digest
from steer_eval.userfiles import read_text, write_atomic

logger = logging.getLogger(__name__)

RECORD = ".exports.json"


class _Record(BaseModel):
    """A name alone would not tell our files from the user's."""

    format: Literal[1] = 1
    sha256: dict[Annotated[str, StringConstraints(pattern=r"^(figures|tables)/[\w.+-]+$")], str]


def update_exports(output: Path, current: Mapping[str, bytes], write: bool) -> None:
    """Remove each earlier export that is not among `current`; with `write`, put all of those in place.

    A file that the user has edited, or that has a name we need, moves to `earlier/` instead.
    """
    before, now = _recorded(output), {name: _hash(content) for name, content in current.items()}
    stale = {name for name in before if before[name] != now.get(name)}
    for name in sorted(stale | (now.keys() if write else set())):
        if (output / name).is_file():
            _clear(output, name, ours=(before.get(name), now.get(name)))
    kept = now if write else {name: before[name] for name in before if name not in stale}
    # The record comes before the files, so that an interrupted export leaves none that it does not list.
    if kept:
        write_atomic(output / RECORD, _Record(sha256=kept).model_dump_json(indent=1))
    else:
        (output / RECORD).unlink(missing_ok=True)
    for name in now if write else ():
        write_atomic(output / name, current[name])
    for folder in {(output / name).parent for name in stale}:
        with suppress(OSError):
            folder.rmdir()


def _clear(output: Path, name: str, ours: tuple[str | None, ...]) -> None:
    content = (output / name).read_bytes()
    if _hash(content) not in ours:
        aside = output / "earlier" / f"edited-{digest(_hash(content))}" / name
        write_atomic(aside, content)
        logger.warning("%s is not as steer-eval exported it, so it was moved to %s", output / name, aside)
    (output / name).unlink()


def _recorded(output: Path) -> dict[str, str]:
    if not (output / RECORD).exists():
        return {}
    try:
        return _Record.model_validate_json(read_text(output / RECORD)).sha256
    except ValidationError:
        raise SteerEvalError(
            f"{output / RECORD} is damaged or from another version, so earlier exports cannot be told from "
            "your own files; remove it and those exports, or name another folder"
        ) from None


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
