"""What a study's tuning will evaluate, and the checks on it that need no model."""

from steer_eval.discover.corpus import read_corpus
from steer_eval.discover.labels.concepts import concepts_for
from steer_eval.discover.labels.files import label_files
from steer_eval.discover.labels.options import CORPUS, NEURONPEDIA
from steer_eval.errors import SteerEvalError
from steer_eval.llm.client import connect
from steer_eval.llm.endpoint import check_names
from steer_eval.search.tuning.storage import check_storage
from steer_eval.study.options import StudyOptions
from steer_eval.study.plan import (
    Evaluation,
    Plan,
    Work,
    check_together,
    evaluation,
    generated_tokens,
    is_local,
    sae_layers,
)
from steer_eval.study.task_checks import check_objective, definitions
from steer_eval.study.tuning_options import TuningOptions
from steer_eval.userfiles import located


def on_split(config: StudyOptions, options: TuningOptions, split: str, task: str | None = None) -> Evaluation:
    limits = {
        "train": options.set_aside + options.limit,
        "validation": options.validation_limit,
        "test": options.test_limit,
    }
    return evaluation(config, task or options.task, split, limits[split], options)


def twin_of(config: StudyOptions, options: TuningOptions) -> Evaluation | None:
    """The likelihood task that a generative one takes its gradients from, in the twin's own protocol."""
    if "gradient" not in options.optimiser or not generated_tokens(on_split(config, options, "train")):
        return None
    plain = options.model_copy(update={"gen_kwargs": "", "apply_chat_template": False})
    return on_split(config, plain, "train", f"{options.task}_mc")


def plan_tuning(config: StudyOptions, offline: bool) -> Plan:
    if config.sae is None:
        raise SteerEvalError("tuning needs SAEs: give sae.source or sae.train")
    plan = Plan()
    for options in map(config.inherited, config.tuning):
        with located(f"tuning on {options.task}"):
            _check_tasks(config, options)
            plan += _work(config, options) + _features(config, options, offline) + _services(options, offline)
    return plan


def _check_tasks(config: StudyOptions, options: TuningOptions) -> None:
    tested = [on_split(config, options, "test", task) for task in (options.task, *options.transfer)]
    for each in tested:
        first, *others = definitions(each.task, each.options)
        if others:
            example = f", such as {first['task']}" if "task" in first else ""
            raise SteerEvalError(f"{each.task} is a group; name single tasks{example}")
        if options.reference and first.get("output_type", "generate_until") != "generate_until":
            raise SteerEvalError(
                f"reference: a chat model can answer only a generative task, and {each.task} is not one"
            )
    check_together(tested)
    check_objective(options.objective, options.task, tested[0].options)


def _work(config: StudyOptions, options: TuningOptions) -> Plan:
    train, twin = on_split(config, options, "train"), twin_of(config, options)
    searches = 1 + ("random" in options.controls)
    descends = options.optimiser == "gradient" or (
        options.optimiser == "auto" and not generated_tokens(train)
    )
    trials = options.epochs if descends else options.trials
    tested = 1 + searches * min(trials, options.top)
    work = [Work(train, 1 + searches * trials), *([Work(twin, searches * options.epochs)] if twin else [])]
    zero = "zero" in options.controls
    work += [Work(on_split(config, options, split), tested + zero) for split in ("validation", "test")]
    return Plan(work + [Work(on_split(config, options, "test", task), tested) for task in options.transfer])


def _features(config: StudyOptions, options: TuningOptions, offline: bool) -> Plan:
    available = sae_layers(config, offline)
    for layer in (*(options.layers or ()), *(layer for layer, _ in options.named_features)):
        if available and layer is not None and layer not in available:
            raise SteerEvalError(f"layer {layer} has no SAE; these have: {', '.join(map(str, available))}")
    if options.labels not in (None, CORPUS, NEURONPEDIA):
        label_files(str(options.labels))
    if options.feature and options.unit == "raw" and not (options.labels or options.labeller):
        return Plan()

    unchecked = []
    if offline and not (options.texts or is_local(options.corpus)):
        unchecked.append("the hub's data sets")
    else:
        read_corpus(options.text_options)
    if options.feature:
        return Plan(unchecked=unchecked)
    count = options.selector_concepts if options.selector else len(concepts_for(options)[0])
    stage = f"Choose {count * options.features_per_concept} features for {options.task} by {count} concepts"
    return Plan(stages=[stage], unchecked=[*unchecked, "the labels"])


def _services(options: TuningOptions, offline: bool) -> Plan:
    unchecked = []
    for role in ("selector", "labeller", "reference"):
        model, url, key_env = (getattr(options, role + ending) for ending in ("", "_url", "_key_env"))
        with located(role):
            if model and offline:
                unchecked.append(f"the {role} and its key")
                check_names(model, url, key_env)
            elif model:
                connect(model, url, key_env).check()
    if options.storage and offline:
        unchecked.append("the storage")
    elif options.storage:
        check_storage(options.storage)
    return Plan(unchecked=unchecked)
