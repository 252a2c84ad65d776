"""What a study will evaluate, known from its config alone, and the checks that need no model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steer_eval.data.sources import data_folder
from steer_eval.digest import digest
from steer_eval.discover.corpus import read_corpus
from steer_eval.errors import SteerEvalError
from steer_eval.harness.catalogue import manager_for
from steer_eval.harness.options import TaskOptions, as_settings
from steer_eval.sae.source import open_saes
from steer_eval.study.options import StudyOptions
from steer_eval.study.task_checks import check_settings
from steer_eval.userfiles import located

_READ_THE_CORPUS = ("steer_perplexity", "steer_translate")
_CHAT_ROLES = ("judge", "formatter")


@dataclass(frozen=True)
class Evaluation:
    """At most `limit` examples of one split of a task. Made by `evaluation`."""

    task: str
    split: str
    limit: int | None
    options: TaskOptions

    @property
    def metadata(self) -> dict[str, Any]:
        return as_settings(self.options.metadata, "metadata") | {"split": self.split}

    @property
    def key(self) -> str:
        return digest(self.task, self.split, self.limit, self.options)


def evaluation(
    config: StudyOptions, task: str, split: str, limit: int | None, options: TaskOptions | None = None
) -> Evaluation:
    """Adds the study's seed, and its corpus and judge to the tasks that use them."""
    options = config.inherited(options or TaskOptions())
    shared = {"corpus": config.corpus} if task.startswith(_READ_THE_CORPUS) else {}
    if config.judge and task.startswith("steer_mlqa"):
        shared |= config.judge.as_metadata("judge") | {"primary_metric": "judge_acc,none"}
    own = as_settings(options.metadata, "metadata")
    if "split" in own:
        raise SteerEvalError("metadata: a study chooses the splits itself; leave split out")
    settings = {name: getattr(options, name) for name in TaskOptions.model_fields}
    settings |= {"metadata": shared | own, "gen_kwargs": as_settings(options.gen_kwargs, "gen_kwargs")}
    return Evaluation(task, split, limit, TaskOptions(**settings))


def side_effect_evaluations(config: StudyOptions) -> list[Evaluation]:
    options = config.side_effects
    with located("side_effects"):
        found = [evaluation(config, task, "test", options.limit, options) for task in options.tasks]
        check_together(found)
    return found


def check_together(evaluations: Sequence[Evaluation]) -> None:
    """The settings of one part of the config, given the evaluations that share them."""
    for each in evaluations:
        check_settings(each.task, each.options, beside=[other.task for other in evaluations])


@dataclass(frozen=True)
class Work:
    evaluation: Evaluation
    steerings: int
    """At most this many run on it."""


@dataclass(frozen=True)
class Plan:
    work: list[Work] = field(default_factory=list)
    """Every evaluation in it is prepared before the first long stage."""
    stages: list[str] = field(default_factory=list)
    """A line for each piece of work that is no evaluation."""
    unchecked: list[str] = field(default_factory=list)
    """What a dry run could not check."""

    def __add__(self, other: "Plan") -> "Plan":
        unchecked = list(dict.fromkeys(self.unchecked + other.unchecked))
        return Plan(self.work + other.work, self.stages + other.stages, unchecked)


def is_local(corpus: str) -> bool:
    return corpus != "flores" or data_folder() is not None


def plan_saes(config: StudyOptions, offline: bool) -> Plan:
    if config.sae and config.sae.train:
        options = config.inherited(config.sae.train)
        readable = not offline or bool(options.texts) or is_local(options.corpus)
        if readable:
            read_corpus(options)
        layers = f"layers {', '.join(map(str, options.layers))}" if options.layers else "every layer"
        stage = f"Train SAEs of {options.width} features on {layers}, {options.steps} steps each"
        return Plan(stages=[stage], unchecked=[] if readable else ["the hub's data sets"])
    sae_layers(config, offline)
    return Plan(unchecked=["the SAEs' weights"] if config.sae else [])


def sae_layers(config: StudyOptions, offline: bool) -> Sequence[int] | None:
    """The layers that will have an SAE; None where only the model or the hub can tell."""
    if config.sae is None:
        return None
    if config.sae.train:
        return config.sae.train.layers
    source = str(config.sae.source)
    if offline and source.count("/") == 1 and not Path(source).is_absolute():
        return None
    return open_saes(source, config.sae.sae_id).layers


def check_tasks(evaluations: Sequence[Evaluation], offline: bool) -> list[str]:
    """Load each task's data and reach its judge. Returns what was left out for being `offline`."""
    unchecked = []
    for each in {digest(e.task, e.metadata, e.options.include_path): e for e in evaluations}.values():
        metadata = each.metadata
        for role in filter(metadata.get, _CHAT_ROLES if offline else ()):
            unchecked.append(f"the {role} and its key")
            metadata = {key: value for key, value in metadata.items() if not key.startswith(role)}
        manager = manager_for([each.task], metadata, include_path=each.options.include_path)
        if offline and not _needs_no_hub(each):
            unchecked.append("the hub's data sets")
            continue
        with located(each.task):
            manager.load([each.task])
    return list(dict.fromkeys(unchecked))


def _needs_no_hub(each: Evaluation) -> bool:
    if each.task.startswith(_READ_THE_CORPUS):
        return is_local(each.metadata["corpus"])
    return each.task.startswith("steer_generate") or (each.task.startswith("steer_") and is_local("flores"))


def generated_tokens(each: Evaluation) -> int:
    """The most that one example can generate; 0 for a likelihood task or a group."""
    entry = manager_for([each.task], include_path=each.options.include_path).task_index.get(each.task)
    own = (entry and (entry.cfg or {}).get("generation_kwargs")) or {}
    return (own | as_settings(each.options.gen_kwargs, "gen_kwargs")).get("max_gen_toks", 256) if own else 0
