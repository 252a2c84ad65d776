"""The base of every group of options. Commands and study configs both derive from these classes."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from steer_eval.errors import SteerEvalError, did_you_mean


class Options(BaseModel):
    """Immutable, validated settings. The docstring under a field is its help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                hint = did_you_mean(str(key), cls.model_fields) or f"; known: {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key {key!r}{hint}")
        return values

    @classmethod
    def parse(cls, values: Any, source: str) -> Self:
        """Validate what a user wrote in `source`, which the error names."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = [
                (".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, "))
                for fault in error.errors()
            ]
            message = "; ".join(f"{place}: {text}" if place else text for place, text in faults)
            raise SteerEvalError(f"{source}: {message}") from None


class ModelOptions(Options):
    """Which model to load, and how."""

    model: str
    """A Hugging Face model id, or a local folder."""
    device: str | None = None
    """For example cpu or cuda:0. Default: a GPU if there is one."""
    dtype: str = "auto"
    """float32, bfloat16, float16, or auto for the checkpoint's own."""
    model_args: str = ""
    """Further arguments of lm-eval's hf model, as key=value,key=value."""
