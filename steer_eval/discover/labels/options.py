"""Settings for labels and for choosing features. No two fields share a name, so one command takes both."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from steer_eval.discover.options import TextOptions
from steer_eval.options import ModelOptions, Options

NEURONPEDIA, CORPUS = "neuronpedia", "corpus"
MAX_CONCEPTS = 1000


class LabelOptions(Options):
    """Where the features' labels come from, and what searches them."""

    labels: str | None = Field(None, min_length=1)
    """A file or folder of labels; neuronpedia, to download them; or corpus, to write them from the texts
    that activate each feature most. Default: neuronpedia for SAEs that it hosts, otherwise corpus."""
    labeller: str | None = None
    """A chat model that writes the labels, with one request a feature. Default: the activating words."""
    labeller_url: str | None = None
    """The labeller's OpenAI-compatible base URL. Default: OPENAI_BASE_URL, or else OpenAI."""
    labeller_key_env: str | None = None
    """The environment variable with the labeller's key."""
    label_contexts: int = Field(20, ge=1, le=100)
    """The most activating texts that a written label rests on."""
    embedding_model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The sentence-transformers model, or its folder, that compares concepts with labels."""
    neuronpedia_url: str = Field(
        "https://neuronpedia-datasets.s3.us-east-1.amazonaws.com", pattern=r"^https?://[^@?#\s]+$"
    )
    """The S3 bucket with Neuronpedia's exports, or a mirror of it."""

    @model_validator(mode="after")
    def _check_labeller(self) -> Self:
        if self.labeller is None and (self.labeller_url or self.labeller_key_env):
            raise ValueError("labeller_url and labeller_key_env need labeller, the model's name")
        if self.labeller is not None and self.labels not in (None, CORPUS):
            raise ValueError(f"labeller writes new labels, so labels must be {CORPUS} or left out")
        return self


class SelectorOptions(Options):
    """The concepts whose nearest features are chosen. The numbers are those of Farhang et al."""

    concepts: tuple[str, ...] = Field((), max_length=MAX_CONCEPTS, json_schema_extra={"verbatim": True})
    """Your own concepts. Repeat the flag for each."""
    concepts_file: Path | None = None
    """Your own concepts in a file: one a line, a CSV with a concept column, or a YAML or JSON list."""
    selector: str | None = None
    """A chat model that proposes the concepts from examples of the task."""
    selector_url: str | None = None
    """The selector's OpenAI-compatible base URL. Default: OPENAI_BASE_URL, or else OpenAI."""
    selector_key_env: str | None = None
    """The environment variable with the selector's key."""
    selector_examples: PositiveInt = 24
    """Set-aside examples that the selector sees."""
    selector_concepts: int = Field(10, ge=1, le=100)
    """Concepts that the selector proposes."""
    features_per_concept: PositiveInt = 2
    """Features that each concept takes."""

    @field_validator("concepts", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if sum(map(bool, (self.concepts, self.concepts_file, self.selector))) > 1:
            raise ValueError("give only one of concepts, concepts_file and selector")
        if self.selector is None and (self.selector_url or self.selector_key_env):
            raise ValueError("selector_url and selector_key_env need selector, the model's name")
        return self

    @property
    def has_concepts(self) -> bool:
        return bool(self.concepts or self.concepts_file or self.selector)


class FeaturesOptions(TextOptions):
    """The SAEs of `steer-eval features`, and the texts that their labels are written from."""

    sae: str
    """A sae-lens release, a folder with one SAE, or a folder of such folders."""
    sae_id: str | None = None
    """An id or pattern that chooses among several SAEs a layer."""
    top: PositiveInt = 10
    """Features shown for each query."""


class OptionalModelOptions(ModelOptions):
    model: str = ""
    """A Hugging Face model id, or a local folder. Needed to write labels or to measure maxima."""
