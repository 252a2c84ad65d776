"""A study's folder: one run at a time, stages found by content, and earlier results kept."""

import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from steer_eval.digest import digest
from steer_eval.discover.output import PARTS
from steer_eval.errors import SteerEvalError
from steer_eval.folders import exclusively
from steer_eval.study.exported import RECORD, recorded_exports
from steer_eval.study.record import Study
from steer_eval.userfiles import write_atomic

STUDY = "study.json"
REPORTS = ("leaderboard.json", "report.html")
_DRAFTS = ".drafts"


def file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.+-]+", "_", text)[:80]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    if folder.exists() and not folder.is_dir():
        raise SteerEvalError(f"{folder} is a file; name a folder for the study")
    with exclusively(folder, ".lock"):
        try:
            shutil.rmtree(folder / _DRAFTS, ignore_errors=True)
            yield
            shutil.rmtree(folder / PARTS, ignore_errors=True)
        finally:
            shutil.rmtree(folder / _DRAFTS, ignore_errors=True)


def built_once(folder: Path, relative: str, build: Callable[[Path], object]) -> Path:
    """`folder/relative`. If it is missing, `build` fills an empty draft, which one rename puts in place."""
    target = folder / relative
    if not target.is_dir():
        draft = folder / _DRAFTS / uuid.uuid4().hex
        draft.mkdir(parents=True)
        build(draft)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(target)
    return target


def publish(folder: Path, study: Study) -> None:
    """Write `study.json`. A different one that is there moves to `earlier/` first, with all that it names."""
    content = study.model_dump_json(indent=1).encode()
    reports = [*REPORTS, *recorded_exports(folder), RECORD]
    present = {name: (folder / name).read_bytes() for name in (STUDY, *reports) if (folder / name).is_file()}
    if present.get(STUDY) == content:
        return
    if present:
        names = [*present, *_named_files(present.get(STUDY, b""))]

        def copy(draft: Path) -> None:
            for name in names:
                with suppress(FileNotFoundError):
                    write_atomic(draft / name, (folder / name).read_bytes())

        built_once(folder, f"earlier/{digest(present)}", copy)
    for name in reports:
        (folder / name).unlink(missing_ok=True)
    write_atomic(folder / STUDY, content)


def _named_files(content: bytes) -> set[str]:
    try:
        rows = Study.model_validate_json(content).rows
    except ValidationError:
        return set()
    names = {name for row in rows for name in (row.steering_file, row.results_file, row.samples_file) if name}
    return {name for name in names if not Path(name).is_absolute() and ".." not in Path(name).parts}
