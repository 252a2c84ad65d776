"""Finished parts of a search or a training, kept so that a rerun goes on from them."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from steer_eval.digest import digest
from steer_eval.discover.corpus import Corpus
from steer_eval.discover.options import CorpusOptions
from steer_eval.harness.identity import model_identity


class Parts:
    """A part's folder is named by all that the part depends on, so a changed job never finds a stale one."""

    def __init__(
        self, folder: Path, model: Any, corpus: Corpus, rows: Sequence[Sequence[int]], options: CorpusOptions
    ) -> None:
        self._folder = folder
        self._job = digest(
            version("steer-eval"),
            [model.name_or_path, model_identity(model)],
            [corpus.source, list(corpus.groups), corpus.labels, rows],
            options.model_dump(mode="json", exclude={"layers", "batch_tokens"}),
        )

    def folder(self, *part: object) -> Path:
        return self._folder / digest(self._job, part)
