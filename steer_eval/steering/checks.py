"""Checks on the values that a user gives a steering."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from steer_eval.errors import SteerEvalError, did_you_mean


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        hint = did_you_mean(str(value), choices)
        raise SteerEvalError(f"{name} must be one of {', '.join(choices)}, not {value!r}{hint}")
    return value


def finite(name: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= torch.finfo(torch.float32).max:
        raise SteerEvalError(f"{name} must be a finite number, not {value!r}")
    return number
