"""What pins a row down: the command that gives it again, and the conditions that it was measured under."""

from lm_eval.utils import simple_parse_args_string

from steer_eval.data.sources import data_folder
from steer_eval.harness.prepared import Prepared
from steer_eval.study.context import Run
from steer_eval.study.plan import Evaluation
from steer_eval.study.provenance import conditions_hash, shell_command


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
        "device": (run.lm.workers or run.lm).device,
        "tasks": evaluation.task,
        "include_path": options.include_path,
        "metadata": given["metadata"],
        "gen_kwargs": given["gen_kwargs"],
        "num_fewshot": options.num_fewshot,
        "limit": given["limit"],
        "samples": given["samples"],
        "seed": options.seed,
    }
    return shell_command(flags | {"apply_chat_template": options.apply_chat_template}, data_folder())


def conditions(prepared: Prepared, task: str) -> str:
    given = prepared.arguments
    return conditions_hash(
        prepared.tasks[task].dump_config(),
        [example.doc for example in prepared.examples[task]],
        given["apply_chat_template"],
        given["fewshot_random_seed"],
    )
