"""What an lm-eval result says of its metrics. Imports nothing heavy."""

from collections.abc import Mapping
from typing import Any


def metric_keys(result: Mapping[str, Any], task: str) -> list[str]:
    """The task's metrics as `name,filter`."""
    return [key for key in result["results"][task] if "," in key and "_stderr," not in key]


def primary_metric(result: Mapping[str, Any], task: str) -> str:
    """The metric that the task's YAML names as `primary_metric`, else its first."""
    named, keys = result["configs"][task].get("metadata", {}).get("primary_metric"), metric_keys(result, task)
    return next((key for key in keys if not named or named in (key, key.partition(",")[0])), named)


def higher_is_better(result: Mapping[str, Any], task: str, key: str) -> bool:
    return result["higher_is_better"][task].get(key.partition(",")[0]) is not False
