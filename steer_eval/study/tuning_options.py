"""The `tuning` section of a study, which is also the flags of `steer-eval tune`."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from steer_eval.discover.labels.options import LabelOptions, SelectorOptions
from steer_eval.discover.options import TextOptions
from steer_eval.harness.options import TaskOptions
from steer_eval.options import Options
from steer_eval.search.tuning.options import SearchOptions

_FEATURE = re.compile(r"(?:([0-9]+)/)?([0-9]+)")
_TEXT_FIELDS = ("corpus", "languages", "sentences", "texts")


class ExperimentOptions(Options):
    """What is tuned, and what it is compared with. The numbers are those of Farhang et al."""

    task: str
    """An lm-eval task's name, or its YAML file."""
    feature: tuple[str, ...] = ()
    """The features to tune, as LAYER/INDEX. Without them, concepts or a selector choose."""
    layers: tuple[NonNegativeInt, ...] | None = Field(None, min_length=1)
    """The layers whose features concepts choose from. Default: all that have an SAE."""
    unit: Literal["max_activation", "raw"] = "max_activation"
    """What a weight of 1 adds: the feature's maximum activation, or 1 in the SAE's own units."""
    limit: PositiveInt = 500
    """At most this many training examples."""
    validation_limit: PositiveInt = 500
    """At most this many examples to choose the winner on."""
    test_limit: PositiveInt = 1000
    """At most this many examples to report on, for each task."""
    top: int = Field(3, ge=1, le=100)
    """The best trials that are scored on validation and test."""
    controls: tuple[Literal["random", "prior", "zero"], ...] = ("random", "prior", "zero")
    """Beside the unsteered model: random features tuned alike, the unsteered model with its answer prior
    recalibrated, and the SAE at zero weights. '' turns them off."""
    transfer: tuple[str, ...] = ()
    """Other tasks that the tuned steerings are tested on."""
    reference: str | None = None
    """A chat model that answers a generative task too, as a reference row."""
    reference_url: str | None = None
    """The reference's OpenAI-compatible base URL. Default: OPENAI_BASE_URL, or else OpenAI."""
    reference_key_env: str | None = None
    """The environment variable with the reference's key."""
    corpus: str = "flores"
    """The text that labels are written from and maximum activations measured on, where the label source has
    none: flores, sample, or your own parallel text."""
    languages: tuple[str, ...] = Field(("en",), min_length=1)
    """The corpus's languages to read."""
    sentences: PositiveInt | None = None
    """Read at most this many sentences a language or file. Default: all."""
    texts: tuple[Path, ...] = Field((), json_schema_extra={"verbatim": True})
    """Instead of a corpus: files with one text a line. Repeat the flag for each."""

    @field_validator("feature", "layers", "controls", "transfer", "languages", "texts", mode="before")
    @classmethod
    def _lists(cls, value: Any) -> Any:
        items = [value] if isinstance(value, str | int) else value
        return [] if items == [""] else items

    @field_validator("feature", mode="before")
    @classmethod
    def _named_features(cls, value: Any) -> Any:
        items = value if isinstance(value, list | tuple) else [value]
        names = [name.strip() for item in items for name in re.split("[+,]", str(item))]
        for name in names:
            if not _FEATURE.fullmatch(name):
                raise ValueError(f"write {name!r} as LAYER/INDEX, such as 19/1234; tuning finds its weight")
        return names

    @property
    def named_features(self) -> list[tuple[int | None, int]]:
        parts = (name.rpartition("/") for name in self.feature)
        return [(int(layer) if layer else None, int(index)) for layer, _, index in parts]

    @property
    def text_options(self) -> TextOptions:
        names = ("sentences", "texts") if self.texts else _TEXT_FIELDS
        return TextOptions(**{name: getattr(self, name) for name in names})


# pydantic lists the last base's fields first, and so does the command's help.
class TuningOptions(TaskOptions, LabelOptions, SearchOptions, SelectorOptions, ExperimentOptions):
    """One task's tuning, with its controls."""

    seed: int = Field(1234, ge=0, lt=2**32)
    """Seeds the optimiser, the random features, sampling and few-shot examples."""

    @model_validator(mode="after")
    def _check_experiment(self) -> Self:
        if bool(self.feature) == self.has_concepts:
            raise ValueError("give either feature, or one of concepts, concepts_file and selector")
        if self.feature and self.layers:
            raise ValueError("layers has no meaning with feature, which names its own")
        if self.reference is None and (self.reference_url or self.reference_key_env):
            raise ValueError("reference_url and reference_key_env need reference, the model's name")
        if self.reference and self.num_fewshot:
            raise ValueError("the reference model is asked without examples; leave out num_fewshot")
        if len({self.task, *self.transfer}) <= len(self.transfer):
            raise ValueError("transfer names a task twice, or the task that is tuned on")
        return self

    @property
    def set_aside(self) -> int:
        """The first training examples, which the selector sees and no trial does."""
        return self.selector_examples if self.selector else 0
