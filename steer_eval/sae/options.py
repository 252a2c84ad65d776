"""Settings for training an SAE."""

from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from steer_eval.options import Options


class SaeOptions(Options):
    """The shape of a TopK SAE, and how long it trains."""

    width: PositiveInt = 128
    """Features in each SAE. Few, broad features steer language best; raise it to tell topics apart."""
    k: PositiveInt = 32
    """Features active on each token."""
    steps: PositiveInt = 1000
    """Optimiser steps for each SAE."""
    step_tokens: PositiveInt = 512
    """Tokens in each optimiser step."""
    learning_rate: PositiveFloat = 3e-3
    """Adam's learning rate."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Fixes the held-out texts, the first weights and the order of tokens."""

    @model_validator(mode="after")
    def _k_fits(self) -> Self:
        if self.k > self.width:
            raise ValueError(f"k ({self.k}) cannot exceed width ({self.width})")
        return self
