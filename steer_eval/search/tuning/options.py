"""The options of one search for weights."""

import re
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_serializer, field_validator

from steer_eval.options import Options

DATABASES = ("postgresql", "sqlite")


def is_url(storage: str) -> bool:
    return "://" in storage


def shown(storage: str) -> str:
    """What may be printed or saved. Any part of a mistyped URL can be its password, so only the kind is."""
    return f"{storage.partition('://')[0]}://…" if is_url(storage) else storage


class SearchOptions(Options):
    """How weights are searched for. The budget and the range are those of Farhang et al., Section 2.3."""

    model_config = Options.model_config | {"hide_input_in_errors": True}

    optimiser: Literal["auto", "tpe", "gradient", "gradient+tpe"] = "auto"
    """auto is gradient where the task is scored by likelihood, else tpe. With gradient or gradient+tpe, a
    generative task takes its gradients from its _mc twin."""
    objective: str = "default"
    """default (the task's primary metric), or a metric such as acc_norm or bleu,full."""
    bound: PositiveFloat = 0.3
    """Each weight lies between minus this and this."""
    trials: int = Field(100, ge=1, le=100_000)
    """TPE runs until the study has this many trials. Raise it later, and the study continues."""
    at_once: PositiveInt = 4
    """Trials that share one pass over the examples."""
    prune_after: PositiveInt = 100
    """Examples that every trial sees."""
    prune_every: PositiveInt = 50
    """Examples between two comparisons with the median of the completed trials."""
    stop_below: float = Field(0.05, ge=0, le=1)
    """Stop a trial whose accuracy on the first prune_after examples is lower."""
    epochs: int = Field(3, ge=1, le=1000)
    """Gradient tuning's passes over the examples. Each ends in a trial."""
    step_examples: PositiveInt = 16
    """Examples in each gradient step."""
    learning_rate: PositiveFloat = 0.25
    """Adam's first step size, as a fraction of the bound."""
    seed: NonNegativeInt = 1234
    """Fixes TPE's draws and the order of gradient steps."""
    storage: str | None = Field(None, repr=False)
    """Where Optuna keeps the trials: a file, or a postgresql:// or sqlite:/// URL. Default: tuning.journal
    in the output folder."""

    @field_validator("storage")
    @classmethod
    def _file_or_database(cls, storage: str | None) -> str | None:
        if storage is None:
            return None
        storage = storage.strip()
        if not storage or (not is_url(storage) and re.search(r"^\w[\w+]+:|:.*@|password=", storage)):
            raise ValueError("write a file's path, or a URL such as postgresql://USER:PASSWORD@HOST/DATABASE")
        if is_url(storage) and not re.match(rf"({'|'.join(DATABASES)})(\+\w+)?://", storage):
            raise ValueError(f"the URL must begin with {' or '.join(f'{kind}://' for kind in DATABASES)}")
        # The rest of the password would be taken for the host's name, and sent to a name server.
        if storage.startswith("postgresql") and storage.count("@") > 1:
            raise ValueError("write an @ in the user's name or the password as %40")
        return storage

    @field_serializer("storage")
    def _without_password(self, storage: str | None) -> str | None:
        return storage and shown(storage)
