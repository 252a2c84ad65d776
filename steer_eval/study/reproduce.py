"""What pins a row down: the command that gives it again, and the conditions that it was measured under."""

import json
import shlex
from typing import Any

from lm_eval.utils import simple_parse_args_string

from steer_eval.data.sources import DATA_VARIABLE, data_folder
from steer_eval.harness.prepared import Prepared
from steer_eval.study.context import Run
from steer_eval.study.folder import digest
from steer_eval.study.plan import Evaluation

# These say where something lies. What lies there is hashed.
_PLACES = ("data_source", "corpus", "config_source", "dataset_path", "dataset_kwargs")


def lm_eval_command(run: Run, evaluation: Evaluation, steering_file: str | None) -> str:
    """For a POSIX shell in the study's folder."""
    given, options = run.prepared(evaluation).arguments, evaluation.options
    model_args = {
        "pretrained": run.config.model,
        "dtype": str(run.lm.model.dtype).removeprefix("torch."),
        **simple_parse_args_string(run.config.model_args),
        **({"steering": steering_file} if steering_file else {}),
    }
    flags = {
        "model": "steered_hf",
        "model_args": model_args,
        "device": run.lm.device,
        "tasks": evaluation.task,
        "include_path": options.include_path,
        "metadata": given["metadata"],
        "gen_kwargs": given["gen_kwargs"],
        "num_fewshot": options.num_fewshot,
        "limit": given["limit"],
        "samples": given["samples"],
        "seed": options.seed,
    }
    words = ["lm_eval"]
    for flag, value in flags.items():
        if value is not None:
            words += [
                f"--{flag}",
                json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value),
            ]
    words += ["--apply_chat_template"] * options.apply_chat_template
    data = f"{DATA_VARIABLE}={shlex.quote(str(folder))} " if (folder := data_folder()) else ""
    return data + shlex.join(words)


def conditions(prepared: Prepared, task: str) -> str:
    """Leaves out the model, so that different models can be ranked together."""
    config = prepared.tasks[task].dump_config()
    return digest(
        _placeless(config) | {"metadata": _placeless(config.get("metadata") or {})},
        [example.doc for example in prepared.examples[task]],
        prepared.arguments["apply_chat_template"],
        prepared.arguments["fewshot_random_seed"] if config.get("num_fewshot") else None,
    )


def _placeless(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _PLACES}
