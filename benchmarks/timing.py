"""Imports nothing, so that it also serves on a machine without lm-eval."""

import time
from collections.abc import Callable
from typing import Any


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that `work` took, and its value."""
    start = time.perf_counter()
    value = work()
    return time.perf_counter() - start, value
