"""Measure steerings on one split of a task, and make the leaderboard's rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steer_eval.harness.answering import SteeringFailed
from steer_eval.harness.prepared import Prepared, Result, metric_keys
from steer_eval.harness.results import write_result
from steer_eval.scoring.statistics import Estimate, Scores, interval, paired
from steer_eval.search.objective import only_task, primary_metric
from steer_eval.steering.steering import Steering
from steer_eval.study.context import Run
from steer_eval.study.folder import built_once, digest, file_name
from steer_eval.study.plan import Evaluation, side_effect_evaluations
from steer_eval.study.record import Candidate, FeatureScore, Interval, Row, SideEffect, Tuning
from steer_eval.study.reproduce import conditions, lm_eval_command

FEWEST_EXAMPLES = 30
"""Below this a row is marked as too small: a rate's interval can then be wider than ±0.17."""


@dataclass(frozen=True)
class Entry:
    """A method and its steering; None is unsteered. `none`, `prompt` and controls are the baselines."""

    method: str
    steering: Steering | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of its `Row`, such as name, language, winner, control, checks, tuned_on or rank."""
    failure: str | None = None
    """Why the method has no steering. Its row then says so, and nothing is run."""


@dataclass(frozen=True)
class Measured:
    """A row, and its primary metric on each example, for paired comparisons."""

    row: Row
    examples: tuple[str, ...] = ()
    scores: Scores | None = None


@dataclass(frozen=True)
class Findings:
    """What one section of the config adds to the study."""

    measured: Sequence[Measured] = ()
    feature_scores: Sequence[FeatureScore] = ()
    candidates: Sequence[Candidate] = ()
    tunings: Sequence[Tuning] = ()
    notes: Sequence[str] = ()


def measure(
    run: Run,
    evaluation: Evaluation,
    entries: Sequence[Entry],
    experiment: str | None = None,
    side_effects: bool = True,
) -> list[Measured]:
    """One row for each entry, with its files written. `experiment` defaults to the task's name."""
    prepared = run.prepared(evaluation)
    task = only_task(prepared)
    live = [entry.steering for entry in entries if entry.failure is None]
    outcomes = iter(list(prepared.outcomes(live, on_progress=run.on_progress)))
    effects = _side_effects(run, [steering for steering in live if steering and side_effects])
    settings = prepared.tasks[task].config.metadata or {}
    shared = {
        "model": run.lm.name,
        "task": task,
        "experiment": experiment or task,
        "split": evaluation.split,
        "n": len(prepared),
        "too_small": len(prepared) < FEWEST_EXAMPLES,
        "language": settings.get("language"),
        "conditions": conditions(prepared, task),
        "data_source": settings.get("data_source") or prepared.tasks[task].config.dataset_path,
    }
    examples = tuple(
        str(example.doc.get("example_id", example.doc_id)) for example in prepared.examples[task]
    )

    measured = []
    for entry in entries:
        outcome = entry.failure or next(outcomes)
        fields = shared | _described(run, evaluation, entry) | dict(entry.fields)
        fields["id"] = _row_id(fields)
        if isinstance(outcome, str | SteeringFailed):
            primary = settings.get("primary_metric", "")
            measured.append(Measured(Row(**fields, metrics={}, primary_metric=primary, failure=str(outcome))))
            continue
        scores = {key: prepared.scores(outcome, task, key) for key in metric_keys(outcome, task)}
        primary = primary_metric(outcome, task)
        row = Row(
            **fields,
            **_written(run, evaluation, outcome, fields),
            metrics={key: Interval(**bounds(interval(each))) for key, each in scores.items()},
            primary_metric=primary,
            higher_is_better=_higher_is_better(outcome, task, primary),
            answer_shares=_answer_shares(scores),
            side_effects=tuple(effects.get(entry.steering.fingerprint, ()) if entry.steering else ()),
        )
        measured.append(Measured(row, examples, scores[primary]))
    return measured


def number(value: float) -> float | None:
    """As records store it: None where it is undefined."""
    return value if math.isfinite(value) else None


def bounds(estimate: Estimate) -> dict[str, Any]:
    return {name: number(getattr(estimate, name)) for name in ("value", "low", "high")}


def _row_id(fields: Mapping[str, Any]) -> str:
    parts = [fields.get(name) for name in ("task", "split", "method", "checks", "name", "tuned_on", "rank")]
    flags = ["in_sample"] * bool(fields.get("in_sample"))
    return "/".join(str(part) for part in [*parts, *flags] if part is not None)


def _described(run: Run, evaluation: Evaluation, entry: Entry) -> dict[str, Any]:
    if entry.failure:
        return {"method": entry.method, "name": entry.method}
    if entry.steering is None:
        return {
            "method": entry.method,
            "name": "unsteered",
            "command": lm_eval_command(run, evaluation, None),
        }
    steering = entry.steering.with_provenance(file=None)
    file = f"steerings/{file_name(steering.name)}-{digest(steering.describe())}.safetensors"
    if not (run.folder / file).is_file():
        steering.save(run.folder / file)
    return {
        "method": entry.method,
        "name": steering.name,
        "steering": steering.describe() | {"file": file},
        "steering_file": file,
        "command": lm_eval_command(run, evaluation, file),
    }


def _written(run: Run, evaluation: Evaluation, result: Result, fields: Mapping[str, Any]) -> dict[str, Any]:
    task, label = fields["task"], file_name(fields["method"])
    # A judge can fill in verdicts on a rerun, and the row then gets new files.
    generated = result["configs"][task]["output_type"] == "generate_until"
    replies = [sample["filtered_resps"] for sample in result["samples"][task] if generated]
    key = digest(run.key, evaluation.key, fields["conditions"], fields.get("steering_file"), replies)
    folder = Path("results", f"{file_name(task)}-{label}-{key}").as_posix()
    built_once(run.folder, folder, lambda draft: write_result(result, draft, label))
    return {
        "results_file": f"{folder}/results_{label}.json",
        "samples_file": f"{folder}/samples_{task}_{label}.jsonl",
    }


def _higher_is_better(result: Result, task: str, key: str) -> bool:
    return result["higher_is_better"][task].get(key.partition(",")[0]) is not False


def _answer_shares(scores: Mapping[str, Scores]) -> dict[str, float]:
    shares = {key.partition(",")[0]: each.value for key, each in scores.items() if key.startswith("share_")}
    return {name.removeprefix("share_"): value for name, value in shares.items() if math.isfinite(value)}


def _side_effects(run: Run, steerings: Sequence[Steering]) -> dict[str, list[SideEffect]]:
    """By fingerprint, the change in the primary metric of each side-effect task."""
    distinct = {steering.fingerprint: steering for steering in steerings}
    effects: dict[str, list[SideEffect]] = {fingerprint: [] for fingerprint in distinct}
    for evaluation in side_effect_evaluations(run.config) if distinct else ():
        prepared = run.prepared(evaluation)
        plain, *steered = prepared.outcomes([None, *distinct.values()], None, run.on_progress, brief=True)
        if isinstance(plain, SteeringFailed):
            raise plain
        for fingerprint, result in zip(distinct, steered, strict=True):
            effects[fingerprint] += [_change(prepared, task, plain, result) for task in prepared.tasks]
    return effects


def _change(prepared: Prepared, task: str, plain: Result, steered: Result | SteeringFailed) -> SideEffect:
    key = primary_metric(plain, task)
    before = prepared.scores(plain, task, key)
    failed = isinstance(steered, SteeringFailed)
    return SideEffect(
        **{"value": None} if failed else bounds(paired(prepared.scores(steered, task, key), before)),
        task=task,
        metric=key,
        unsteered=number(before.value),
        higher_is_better=_higher_is_better(plain, task, key),
    )
