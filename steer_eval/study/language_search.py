"""The candidates of a language study, from its cached searches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from steer_eval.discover.corpus import read_corpus
from steer_eval.discover.find import find
from steer_eval.discover.found import read_found, write_found
from steer_eval.discover.output import PARTS
from steer_eval.errors import SteerEvalError
from steer_eval.search.candidates import distinct
from steer_eval.steering.sites import blocks
from steer_eval.steering.steering import Steering
from steer_eval.study.context import Run
from steer_eval.study.language_plan import find_options, section
from steer_eval.study.record import FeatureScore

Pools = dict[str, list[Steering]]
"""Candidates by method."""


@dataclass(frozen=True)
class Found:
    pools: dict[str, Pools]
    """By language."""
    feature_scores: list[FeatureScore]


def find_candidates(run: Run) -> Found:
    options, depth = section(run.config), len(blocks(run.lm.model))
    for name, search in options.searches.items():
        if (deepest := max(search.layers or [0])) >= depth:
            raise SteerEvalError(f"language.find.{name}: layer {deepest}: the model has 0..{depth - 1}")

    pools: dict[str, Pools] = {language: defaultdict(list) for language in options.targets}
    scores: list[FeatureScore] = []
    for name, search in options.searches.items():
        steerings = _searched(run, name)
        # One search's, because scores under different poolings are not on one scale.
        scores = scores or _feature_scores(steerings, search.pooling[0], search.against[0])
        for steering in steerings:
            pool, method = pools[steering.provenance["language"]], search.names[steering.provenance["method"]]
            pool[method] = distinct([*pool[method], *map(steering.scaled, search.strengths)])
    return Found(pools, scores)


def _searched(run: Run, name: str) -> list[Steering]:
    saes = run.saes if "sae" in section(run.config).searches[name].methods else None
    options = find_options(run.config, name, saes.source if saes else None, saes.sae_id if saes else None)

    def build(draft: Path) -> None:
        write_found(find(run.lm, options, run.on_progress, run.folder / PARTS), options, draft)

    settings = options.model_dump(mode="json", exclude={"sae"})
    folder = run.stage(
        "find", [settings, saes and saes.key, list(read_corpus(options).groups.items())], build
    )
    return read_found(folder)


def _feature_scores(steerings: Sequence[Steering], pooling: str, against: str) -> list[FeatureScore]:
    return [
        FeatureScore(
            **{key: notes[key] for key in ("language", "layer", "rank", "score")},
            feature=int(notes["feature"].partition("/")[2].partition("@")[0]),
        )
        for notes in (steering.provenance for steering in steerings)
        if (notes["combined"], notes["pooling"], notes["against"]) == (1, pooling, against)
    ]
