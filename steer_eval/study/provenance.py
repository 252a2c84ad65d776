"""A row's `lm_eval` command and its conditions, for studies and for plain runs. Imports nothing heavy."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from steer_eval.data.sources import DATA_VARIABLE
from steer_eval.digest import digest
from steer_eval.redaction import without_secrets

# These say where something lies. What lies there is hashed.
_PLACES = ("data_source", "corpus", "config_source", "dataset_path", "dataset_kwargs")


def shell_command(flags: Mapping[str, Any], data_folder: Path | None) -> str:
    """For a POSIX shell. True is a bare flag, None and False are left out, and so are credentials."""
    words = ["lm_eval"]
    for flag, value in without_secrets(dict(flags)).items():
        if value is not None and value is not False:
            text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)
            words += [f"--{flag}"] if value is True else [f"--{flag}", text]
    data = f"{DATA_VARIABLE}={shlex.quote(str(data_folder))} " if data_folder else ""
    return data + shlex.join(words)


def conditions_hash(
    config: Mapping[str, Any], docs: Sequence[Any], chat_template: bool, fewshot_seed: int | None
) -> str:
    """Of a task's config, live or from a results file. It leaves out the model, so models can be ranked."""
    return digest(
        _stable(_placeless(config) | {"metadata": _placeless(config.get("metadata") or {})}),
        docs,
        chat_template,
        fewshot_seed if config.get("num_fewshot") else None,
    )


def _placeless(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _PLACES}


def _stable(value: Any) -> Any:
    """A results file holds a function as its name and its address in memory."""
    if isinstance(value, dict):
        return {key: _stable(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_stable, value))
    if isinstance(value, str):
        return re.sub(r" at 0x\w+", "", re.sub(r"^<function (\S+) at 0x\w+>$", r"\1", value))
    return value
