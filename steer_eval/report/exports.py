"""Keep the exported figures and tables in a folder in step with its report."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from steer_eval.digest import digest
from steer_eval.study.exported import RECORD, Exports, recorded_exports
from steer_eval.userfiles import write_atomic

logger = logging.getLogger(__name__)


def update_exports(output: Path, current: Mapping[str, bytes], write: bool) -> None:
    """Remove each earlier export that is not among `current`; with `write`, put all of those in place.

    A file that the user has edited, or that has a name we need, moves to `earlier/` instead.
    """
    before, now = recorded_exports(output), {name: _hash(content) for name, content in current.items()}
    stale = {name for name in before if before[name] != now.get(name)}
    for name in sorted(stale | (now.keys() if write else set())):
        if (output / name).is_file():
            _clear(output, name, ours=(before.get(name), now.get(name)))
    kept = now if write else {name: before[name] for name in before if name not in stale}
    # The record comes before the files, so that an interrupted export leaves none that it does not list.
    if kept:
        write_atomic(output / RECORD, Exports(sha256=kept).model_dump_json(indent=1))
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


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
