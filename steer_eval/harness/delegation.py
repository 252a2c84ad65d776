"""How work reaches the weights when other processes hold them. `steer_eval.search.workers` supplies those."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from steer_eval.engine.requests import OnAnswers, Request
from steer_eval.progress import OnProgress, silent
from steer_eval.steering.steering import Steering
from steer_eval.userfiles import write_atomic

Part = TypeVar("Part")
T = TypeVar("T")
Send = Callable[[Any], None]
OnMessages = Callable[[list[tuple[int, Any]]], None]
"""Receives what jobs have sent since the last call, each after its part's number."""


class Workers(Protocol):
    """Processes that have each loaded the same model."""

    device: str
    """Where each has it, such as cuda."""

    def __len__(self) -> int: ...

    def compute(
        self, steerings: Sequence[Steering | None], requests: Sequence[Request], on_answers: OnAnswers
    ) -> None: ...

    def each(
        self, job: Callable[[Any, Part, Send], T], parts: Sequence[Part], on_messages: OnMessages = ...
    ) -> list[T]:
        """`job(lm, part, send)` for each part, the nth on the nth worker. A part may be run again."""


def workers_of(lm: Any) -> Workers | None:
    return getattr(lm, "workers", None)


def on_model(lm: Any, job: Callable[[Any, OnProgress], T], on_progress: OnProgress = silent) -> T:
    """`job(lm, on_progress)`, on one of the model's workers if it has any."""
    if (workers := workers_of(lm)) is None:
        return job(lm, on_progress)

    def show(messages: list[tuple[int, Any]]) -> None:
        for _, report in messages:
            on_progress(*report)

    return workers.each(lambda own, _, send: job(own, lambda *report: send(report)), [None], show)[0]


def on_model_into(
    lm: Any, job: Callable[[Any, Path, OnProgress], T], folder: Path, on_progress: OnProgress = silent
) -> T:
    """`on_model` for a job that writes files into the folder that it is given."""
    if workers_of(lm) is None:
        return job(lm, folder, on_progress)

    def with_files(own: Any, report: OnProgress) -> tuple[T, dict[Path, bytes]]:
        with tempfile.TemporaryDirectory() as there:
            value, paths = job(own, Path(there), report), filter(Path.is_file, Path(there).rglob("*"))
            return value, {path.relative_to(there): path.read_bytes() for path in paths}

    value, files = on_model(lm, with_files, on_progress)
    for name, content in files.items():
        write_atomic(folder / name, content)
    return value
