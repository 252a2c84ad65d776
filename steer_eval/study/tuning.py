"""The semantic-steering study of Farhang et al.: choose features, tune them, and test beside controls."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from optuna.trial import TrialState

from steer_eval.errors import SteerEvalError
from steer_eval.harness.prepared import Prepared
from steer_eval.harness.tasks.base import SteerTask
from steer_eval.search.objective import only_task
from steer_eval.search.selection import require_scored, score_candidates
from steer_eval.search.tuning.prior import Prior, fit_prior, recalibrated
from steer_eval.search.tuning.trials import Training
from steer_eval.search.tuning.tune import Tuned, tune
from steer_eval.study.context import Run
from steer_eval.study.measure import Entry, Findings, Measured, measure
from steer_eval.study.record import Trial, TunedFeature, Tuning
from steer_eval.study.tuning_features import feature_spaces
from steer_eval.study.tuning_options import TuningOptions
from steer_eval.study.tuning_plan import on_split, twin_of
from steer_eval.study.tuning_reference import check_answerable, reference_entry

_STATES: dict[TrialState, Any] = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}
_UNITS = {"max_activation": "fraction of the feature's maximum activation", "raw": "the SAE's raw units"}


def run_tuning(run: Run) -> Findings:
    sections = [run.config.inherited(options) for options in run.config.tuning]
    examples = [_training(run, options) for options in sections]
    parts = [_experiment(run, options, *each) for options, each in zip(sections, examples, strict=True)]
    # Two experiments that reach one task share its unsteered row.
    measured = {each.row.id: each for part in parts for each in part.measured}
    return Findings(
        measured=list(measured.values()),
        tunings=[tuning for part in parts for tuning in part.tunings],
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
    )


def _training(run: Run, options: TuningOptions) -> tuple[Training, Training | None]:
    """The training examples and their twins, with the checks that should come before any long work."""
    prepared = run.prepared(on_split(run.config, options, "train"))
    if len(prepared) <= options.set_aside:
        raise SteerEvalError(
            f"{options.task} has {len(prepared)} training examples, and the selector takes "
            f"{options.set_aside} of them; lower selector_examples"
        )
    for task in (options.task, *options.transfer):
        tested = run.prepared(on_split(run.config, options, "test", task))
        only_task(tested)
        if options.reference:
            check_answerable(tested)
    training = Training(prepared, _places(prepared)[options.set_aside :])
    if options.objective != "default":
        score_candidates(prepared, [None], options.objective, training.places[:1])
    if (evaluation := twin_of(run.config, options)) is None:
        return training, None
    twins = run.prepared(evaluation)
    twin = Training(twins, _places(twins)[options.set_aside :])
    if _ids(twin) != _ids(training):
        raise SteerEvalError(
            f"{twin.name} trains on other examples than {training.name}, perhaps on its test examples; "
            "use the optimiser tpe"
        )
    return training, twin


def _places(prepared: Prepared) -> Sequence[int]:
    """The selector and the pruner see the first examples. Ours are shuffled; others may be sorted."""
    if isinstance(prepared.tasks[only_task(prepared)], SteerTask):
        return range(len(prepared))
    return np.random.RandomState(0).permutation(len(prepared)).tolist()


def _ids(training: Training) -> list[Any]:
    return [example.doc.get("example_id", example.doc) for example in training.examples]


def _experiment(run: Run, options: TuningOptions, training: Training, twin: Training | None) -> Findings:
    set_aside = Training(training.prepared, _places(training.prepared)[: options.set_aside])
    spaces = feature_spaces(run, options, set_aside)
    tuned = {
        method: tune(training, space, options, run.folder, method, twin, run.on_progress)
        for method, space in spaces.by_method.items()
    }
    best = {method: _best(each, method, training, options) for method, each in tuned.items()}
    # The control chooses on validation too, or that choice alone would put the winner ahead of it.
    chosen = {method: _chosen(run, options, entries) for method, entries in best.items()}
    steered = [_marked(entry, chosen[method]) for method, entries in best.items() for entry in entries]
    prior = fit_prior(training, options.objective) if "prior" in options.controls else None

    own = list(steered)
    if "zero" in options.controls:
        space = spaces.by_method["semantic"]
        zero = space.steering(dict.fromkeys(space.names, 0.0)).with_provenance(name="SAE at zero weights")
        own.append(Entry("zero", zero, {"control": True, "checks": "none"}))
    measured = [
        *_rows(run, options, training, options.task, "validation", own, prior),
        *_rows(run, options, training, options.task, "test", own, prior),
    ]
    for task in options.transfer:
        measured += _rows(run, options, training, task, "test", steered, prior)

    records = [_record(each, method, training, options, chosen[method]) for method, each in tuned.items()]
    return Findings(measured=measured, tunings=records, notes=spaces.notes + _notes(training, options))


def _best(tuned: Tuned, method: str, training: Training, options: TuningOptions) -> list[Entry]:
    fields = {"tuned_on": training.name, "control": method == "random"}
    entries = []
    for rank, trial in enumerate(tuned.best(options.top), 1):
        name = f"{method} {trial.user_attrs['optimiser']} trial {trial.number}"
        steering = tuned.steering(trial).with_provenance(name=name, method=method, task=training.name)
        entries.append(Entry(method, steering, fields | {"rank": rank}))
    if not entries:
        notes = tuned.trials[0].user_attrs
        cause = f"no trial was completed; the first: {notes.get('failure') or notes.get('stopped')}"
        return [Entry(method, fields=fields, failure=cause)]
    return entries


def _chosen(run: Run, options: TuningOptions, entries: Sequence[Entry]) -> Entry | None:
    """The best on the validation split; of equals, the better on the training split."""
    entries = [entry for entry in entries if entry.steering]
    prepared = run.prepared(on_split(run.config, options, "validation"))
    steerings = [entry.steering for entry in entries]
    standings = score_candidates(prepared, steerings, options.objective, None, run.on_progress)
    for standing in standings:
        require_scored(standing.metrics)
    scored = [(s.score, entry) for s, entry in zip(standings, entries, strict=True) if math.isfinite(s.score)]
    return max(scored, key=lambda pair: pair[0])[1] if scored else None


def _marked(entry: Entry, chosen: Entry | None) -> Entry:
    marks = {
        "winner": entry is chosen and entry.method == "semantic",
        "runner_up": chosen is not None and entry is not chosen,
    }
    return replace(entry, fields={**entry.fields, **marks})


def _rows(
    run: Run,
    options: TuningOptions,
    training: Training,
    task: str,
    split: str,
    steered: Sequence[Entry],
    prior: Prior | None,
) -> list[Measured]:
    evaluation = on_split(run.config, options, split, task)
    prepared = run.prepared(evaluation)
    entries = [Entry("none"), *steered]
    if split == "validation":
        entries = [
            replace(e, fields={**e.fields, "in_sample": "rank" in e.fields and not e.fields["runner_up"]})
            for e in entries
        ]
    measured = measure(run, evaluation, entries, side_effects=(task, split) == (options.task, "test"))

    others = []
    if prior and (task == options.task or _same_answers(training, Training(prepared, [0]))):
        fields = {"name": prior.name, "control": True, "tuned_on": training.name}
        others.append(Entry("prior", fields=fields, result=recalibrated(prepared, prior)))
    if options.reference:
        others.append(reference_entry(prepared, options, run.on_progress))
    return measured + measure(run, evaluation, others)


def _same_answers(a: Training, b: Training) -> bool:
    ours, theirs = ((each.task.OUTPUT_TYPE, each.examples[0].doc.get("answer_names")) for each in (a, b))
    return ours == theirs and ours[1] is not None


def _record(
    tuned: Tuned, method: str, training: Training, options: TuningOptions, chosen: Entry | None
) -> Tuning:
    best = tuned.best(1)
    if chosen and chosen.steering:
        best = [tuned.trials[chosen.steering.provenance["trial"]]]
    hosted = [
        id_
        for edit in tuned.space.unit.describe()["edits"]
        for id_ in edit["neuronpedia_ids"] or [None] * len(edit["features"])
    ]
    features = [
        TunedFeature(
            layer=feature.layer,
            feature=feature.index,
            weight=trial.params[feature.name],
            label=feature.label,
            concept=feature.concept,
            neuronpedia_id=id_,
        )
        for trial in best
        for feature, id_ in zip(tuned.space.features, hosted, strict=True)
    ]
    trials = [
        Trial(number=t.number, optimiser=t.user_attrs["optimiser"], state=_STATES[t.state], value=t.value)
        for t in tuned.trials
    ]
    return Tuning(
        task=training.name,
        method=method,
        unit=_UNITS[options.unit],
        trials=tuple(trials),
        best=tuple(features),
    )


def _notes(training: Training, options: TuningOptions) -> list[str]:
    settings = training.task.config.metadata or {}
    source = f" from {settings['data_source']}" if "data_source" in settings else ""
    notes = [f"{training.name} was tuned on {len(training.places)} training examples{source}."]
    if "extractor" in settings:
        notes.append(f"The answers to {training.name} were read by {settings['extractor']}.")
    if training.name.startswith("steer_xwinograd") and options.transfer:
        notes.append(
            "XWinograd's rows in other languages include translations of English ones, and the data does not "
            "say which. So some transfer examples may have been tuned on."
        )
    if options.feature:
        notes.append(f"The features of {training.name}'s semantic rows were named by the user.")
    return notes
