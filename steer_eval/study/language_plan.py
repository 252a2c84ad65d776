"""The searches and evaluations that a `language` section stands for."""

from dataclasses import dataclass
from typing import Any

from steer_eval.discover.corpus import read_corpus
from steer_eval.discover.options import FindOptions
from steer_eval.errors import SteerEvalError
from steer_eval.study.language_options import Experiment, LanguageOptions, Search
from steer_eval.study.options import StudyOptions
from steer_eval.study.plan import Evaluation, Plan, Work, evaluation, is_local, sae_layers
from steer_eval.study.task_checks import check_objective, check_settings
from steer_eval.userfiles import located

_LAYERS_IF_UNKNOWN = 32


@dataclass(frozen=True)
class Splits:
    select: Evaluation
    test: Evaluation


@dataclass(frozen=True)
class Question:
    """One experiment for one language."""

    kind: str
    language: str
    options: Experiment
    plain: Splits
    prompted: Splits | None


def section(config: StudyOptions) -> LanguageOptions:
    if config.language is None:
        raise SteerEvalError("the config has no language section")
    return config.language


def questions(config: StudyOptions) -> list[Question]:
    """In the order that they run: MLQA needs translation's results."""
    options, found = section(config), []
    for kind, experiment in options.experiments.items():
        family = "flores" if kind == "translate" and config.corpus == "flores" else kind
        for language in options.languages_of(kind):
            task = f"steer_{family}_{language}"
            prompted = None if kind == "generate" else _splits(config, f"{task}_prompted", experiment)
            found.append(Question(kind, language, experiment, _splits(config, task, experiment), prompted))
    return found


def _splits(config: StudyOptions, task: str, options: Experiment) -> Splits:
    return Splits(
        evaluation(config, task, "validation", options.select_limit, options),
        evaluation(config, task, "test", options.test_limit, options),
    )


def find_options(config: StudyOptions, name: str, sae: str | None, sae_id: str | None = None) -> FindOptions:
    """What `find` gets for the search of this name."""
    options = section(config)
    search = config.inherited(options.searches[name])
    values = {key: getattr(search, key) for key in FindOptions.model_fields}
    values["targets"] = [code for code in options.targets if search.against != (code,)]
    if "languages" not in search.model_fields_set:
        values["languages"] = [*search.languages, *options.targets]
    if "sae" in search.methods:
        values |= {"sae": sae, "sae_id": sae_id}
    return FindOptions.parse(values, f"language.find.{name}")


def plan_language(config: StudyOptions, offline: bool) -> Plan:
    options, available = section(config), sae_layers(config, offline)
    counts = dict.fromkeys(options.methods, 0)
    plan = Plan()
    for name, search in options.searches.items():
        plan += _plan_search(config, name, available, offline)
        layers = search.layers or ("sae" in search.methods and available) or ()
        if not layers and search.methods != ("neurons",):
            plan += Plan(
                unchecked=[f"the number of layers, which the estimate takes as {_LAYERS_IF_UNKNOWN}"]
            )
        for method, label in search.names.items():
            counts[label] += _candidates(search, method, len(layers) or _LAYERS_IF_UNKNOWN)
    for question in questions(config):
        each = question.plain.select
        with located(f"language.{question.kind}"):
            check_settings(each.task, each.options)
            check_objective(question.options.objective, each.task, each.options)
        plan += Plan(_work(options, question, counts))
    return plan


def _plan_search(config: StudyOptions, name: str, available: Any, offline: bool) -> Plan:
    search = section(config).searches[name]
    if "sae" in search.methods:
        if config.sae is None:
            raise SteerEvalError(f"language.find.{name}: the method sae needs sae.source or sae.train")
        for layer in sorted(set(search.layers or ()) - set(available)) if available is not None else ():
            have = ", ".join(map(str, available))
            raise SteerEvalError(f"language.find.{name}: layer {layer} has no SAE; these have one: {have}")
    options = find_options(config, name, sae="not yet known")
    readable = not offline or is_local(options.corpus)
    if readable:
        read_corpus(options)
    stage = (
        f"Find {', '.join(options.methods)} in {options.sentences or 'all'} sentences "
        f"of each of {len(options.languages)} languages"
    )
    return Plan(stages=[stage], unchecked=[] if readable else ["the hub's data sets"])


def _candidates(search: Search, method: str, layers: int) -> int:
    """For one language."""
    features = len(search.pooling) * (search.top + len(search.combine))
    found = 1 if method == "neurons" else layers * len(search.against) * (features if method == "sae" else 1)
    return found * len(search.strengths)


def _work(options: LanguageOptions, question: Question, found: dict[str, int]) -> list[Work]:
    experiment = question.options
    counts = {
        method: min(found[method], options.finalists) if question.kind == "mlqa" else found[method]
        for method in options.methods_of(question.kind)
    }
    controls = [count for method, count in counts.items() if method in options.controlled]
    saes = counts.get("sae", 0)
    finalists = min(saes, options.finalists)
    curves = len(experiment.strengths) * (len(counts) + saes * experiment.strengths_by_layer)
    work = [
        Work(question.plain.select, sum(counts.values()) + sum(controls) + curves),
        Work(question.plain.test, 1 + len(counts) + len(controls) + saes * options.in_sample),
    ]
    if question.prompted:
        in_sample = finalists * options.in_sample * (question.kind == "mlqa")
        work += [Work(question.prompted.select, finalists)] * bool(finalists)
        work += [Work(question.prompted.test, 1 + bool(finalists) + in_sample)]
    return work
