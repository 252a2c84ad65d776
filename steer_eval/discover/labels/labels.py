"""Labels in memory, and our own file of them."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from steer_eval.errors import SteerEvalError
from steer_eval.userfiles import write_atomic

T = TypeVar("T")
FORMAT = 1
Kind = Literal["neuronpedia", "user's", "model-written", "token-derived"]


@dataclass(frozen=True)
class SaeIdentity:
    """What labels are checked against. It holds no weights."""

    name: str
    layer: int | None
    d_sae: int
    fingerprint: str
    neuronpedia_id: str | None


@dataclass(frozen=True, slots=True)
class Label:
    index: int
    text: str
    max_activation: float | None = None
    """Above zero, in the units of the SAE as it is loaded; None where that is not known."""


@dataclass(frozen=True)
class SaeLabels:
    sae: SaeIdentity
    kind: Kind
    source: str
    """Where the labels came from, for results."""
    maxima_source: str | None
    """Where `max_activation` came from."""
    dead_left_out: bool
    """Whether every labelled feature is known to fire."""
    labels: tuple[Label, ...]
    """By index. A feature may have several, or none."""


@dataclass(frozen=True)
class Labels:
    saes: tuple[SaeLabels, ...]
    embedding_model: str

    def save(self, path: str | Path) -> None:
        """A JSON file that `LabelOptions.labels` takes."""
        saes = [asdict(part) for part in self.saes]
        write_atomic(path, json.dumps({"format": FORMAT, "saes": saes}, indent=1, ensure_ascii=False))

    @property
    def sources(self) -> tuple[dict[str, Any], ...]:
        """For results: each SAE, and where its labels and maxima came from."""
        return tuple(
            asdict(part.sae)
            | {"kind": part.kind, "source": part.source, "maxima_source": part.maxima_source}
            | {"labelled_features": len({label.index for label in part.labels})}
            for part in self.saes
        )


def restore(shape: type[T], document: Any, where: str | Path, key: str | None = None) -> T:
    """The typed value in one of our versioned JSON documents, or under its `key`."""
    version = document.get("format") if isinstance(document, Mapping) else None
    if version != FORMAT:
        raise SteerEvalError(f"{where}: its format is {version!r}, and this steer-eval reads format {FORMAT}")
    try:
        return TypeAdapter(shape).validate_python(document if key is None else document.get(key))
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or key
        raise SteerEvalError(f"{where}: {place}: {fault['msg']}") from None
