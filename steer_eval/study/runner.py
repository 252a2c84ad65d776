"""Check and run a whole study."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lm_eval.utils import simple_parse_args_string

from steer_eval.errors import SteerEvalError
from steer_eval.harness.options import as_settings
from steer_eval.progress import OnProgress, silent
from steer_eval.redaction import without_secrets
from steer_eval.search.workers.options import WorkerOptions
from steer_eval.search.workers.start import running_model
from steer_eval.study.comparisons import with_comparisons
from steer_eval.study.context import Run
from steer_eval.study.folder import locked, publish
from steer_eval.study.language import run_language
from steer_eval.study.language_plan import plan_language
from steer_eval.study.measure import Findings
from steer_eval.study.options import StudyOptions
from steer_eval.study.plan import Plan, Work, check_tasks, plan_saes, side_effect_evaluations
from steer_eval.study.record import Study
from steer_eval.study.tuning import run_tuning
from steer_eval.study.tuning_plan import plan_tuning

SECTIONS: dict[str, tuple[Callable[[StudyOptions, bool], Plan], Callable[[Run], Findings]]] = {
    "language": (plan_language, run_language),
    "tuning": (plan_tuning, run_tuning),
}
"""By the config's key: the function that plans the section (offline or not), and the one that runs it."""

_PACKAGES = ("steer-eval", "lm-eval", "torch", "transformers", "sae-lens", "sacrebleu")


def check_study(config: StudyOptions, offline: bool = True) -> Plan:
    """Everything that can be checked without the model. `offline` also does without keys and the network."""
    sections = [plan for name, (plan, _) in SECTIONS.items() if getattr(config, name)]
    if not sections:
        raise SteerEvalError(f"the config has nothing to run: add a {' or '.join(SECTIONS)} section")
    if Path(config.model).is_absolute() and not Path(config.model).is_dir():
        raise SteerEvalError(f"model: there is no folder {config.model}")
    plan = sum((section(config, offline) for section in sections), plan_saes(config, offline))
    tested = sum(work.steerings for work in plan.work if work.evaluation.split == "test")
    plan += Plan([Work(each, tested) for each in side_effect_evaluations(config)])
    unchecked = check_tasks([work.evaluation for work in plan.work], offline)
    return Plan(unchecked=["the model"]) + plan + Plan(unchecked=unchecked)


def run_study(
    config: StudyOptions,
    folder: Path,
    on_progress: OnProgress = silent,
    report: Callable[[Path], object] = lambda folder: None,
) -> Study:
    """Write `study.json`, continuing from what the folder holds. `report` runs while it is still locked."""
    folder = folder.expanduser().resolve()
    on_progress("Checking the config and data", 0, 1)
    plan = check_study(config, offline=False)
    on_progress("Checking the config and data", 1, 1)
    with locked(folder), ExitStack() as loaded:
        on_progress("Loading the model and tasks", 0, len(plan.work))
        run = Run(
            config, folder, loaded.enter_context(running_model(config, config, on_progress)), on_progress
        )
        for done, work in enumerate(plan.work, 1):
            run.prepared(work.evaluation)
            on_progress("Loading the model and tasks", done, len(plan.work))

        parts = [section(run) for name, (_, section) in SECTIONS.items() if getattr(config, name)]
        rows = with_comparisons([each for part in parts for each in part.measured])
        notes = [note for part in parts for note in part.notes]
        if config.corpus == "sample":
            notes.append("The parallel text is steer-eval's small model-written sample, not FLORES.")
        # Where the model ran is no part of a result, so a rerun with other workers changes nothing.
        recorded = config.model_dump(mode="json", exclude_unset=True, exclude=set(WorkerOptions.model_fields))
        study = Study(
            name=config.name,
            model=run.lm.name,
            config=without_secrets(_spelt_out(recorded)),
            versions={package: version(package) for package in _PACKAGES},
            seed=config.seed,
            rows=tuple(rows),
            feature_scores=tuple(score for part in parts for score in part.feature_scores),
            candidates=tuple(candidate for part in parts for candidate in part.candidates),
            tunings=tuple(tuning for part in parts for tuning in part.tunings),
            notes=tuple(notes),
        )
        publish(folder, study)
        report(folder)
    return study


def _spelt_out(value: Any, key: str = "") -> Any:
    """With each `key=value,key=value` text as a mapping, in which a credential can be recognised."""
    if isinstance(value, dict):
        return {name: _spelt_out(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_spelt_out, value))
    if isinstance(value, str) and key == "model_args":
        return simple_parse_args_string(value)
    return as_settings(value, key) if isinstance(value, str) and key == "metadata" else value
