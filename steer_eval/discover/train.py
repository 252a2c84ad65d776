"""SAEs for a model that has none: one pass over a corpus, then one SAE at a time."""

import json
import random
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from steer_eval.discover.activations import record, tokenize
from steer_eval.discover.corpus import Corpus, read_corpus
from steer_eval.discover.options import TrainOptions
from steer_eval.discover.output import new_folder
from steer_eval.errors import SteerEvalError
from steer_eval.harness.delegation import on_model_into
from steer_eval.progress import OnProgress, silent
from steer_eval.sae.training import SaeQuality, train_sae
from steer_eval.steering.sites import blocks, resid_post
from steer_eval.userfiles import write_atomic

HELD_OUT_ONE_IN = 10


@dataclass(frozen=True)
class SaeReport(SaeQuality):
    layer: int
    training_tokens: int
    held_out_tokens: int


def _held_out(corpus: Corpus, options: TrainOptions) -> set[int]:
    """The numbers of the texts kept from training. Copies and translations of a text go with it."""
    keys: list[str] = corpus.texts
    if not options.texts:
        keys = [*corpus.groups[options.languages[0]]] * len(corpus.groups)
    distinct = list(dict.fromkeys(keys))
    if len(distinct) < HELD_OUT_ONE_IN:
        raise SteerEvalError(
            f"{corpus.source} has {len(distinct)} different texts; training needs {HELD_OUT_ONE_IN} or more, "
            "one a line"
        )
    held = set(random.Random(options.seed).sample(distinct, len(distinct) // HELD_OUT_ONE_IN))
    return {number for number, key in enumerate(keys) if key in held}


def train_saes(
    lm: Any, options: TrainOptions, output: Path, on_progress: OnProgress = silent
) -> list[SaeReport]:
    """Write `output/layer_N` for each layer, and `output/training.json`. `output` must be new or empty."""
    corpus = read_corpus(options)
    held = _held_out(corpus, options)
    with new_folder(output) as folder:
        return on_model_into(lm, partial(_train, corpus, held, options), folder, on_progress)


def _train(
    corpus: Corpus, held: set[int], options: TrainOptions, lm: Any, folder: Path, on_progress: OnProgress
) -> list[SaeReport]:
    model = lm.model
    rows = tokenize(lm, corpus.texts)
    sites = {layer: resid_post(layer) for layer in sorted(options.layers or range(len(blocks(model))))}
    reports = []
    with record(
        model, rows, token_sites=[*sites.values()], batch_tokens=options.batch_tokens, on_progress=on_progress
    ) as activations:
        for layer, site in sites.items():
            # In the corpus's order, so that the batch size plays no part.
            texts = dict(sorted(item for batch in activations.tokens(site) for item in batch.items()))
            parts = [[x for text, x in texts.items() if (text in held) == side] for side in (False, True)]
            if min(sum(map(len, part)) for part in parts) < 2:
                raise SteerEvalError(f"{corpus.source} has too few tokens to train on and measure an SAE")
            tokens, held_out = map(torch.cat, parts)
            del texts, parts
            quality = train_sae(
                tokens,
                held_out,
                options,
                folder / f"layer_{layer}",
                metadata={"hook_name": site, "model_name": model.name_or_path, "dataset_path": corpus.source},
                device=model.device,
                on_progress=on_progress,
            )
            sizes = {"training_tokens": len(tokens), "held_out_tokens": len(held_out)}
            reports.append(SaeReport(**asdict(quality), layer=layer, **sizes))
        summary = {
            "format": 1,
            "model": model.name_or_path,
            "corpus": corpus.source,
            "options": options.model_dump(mode="json"),
            "saes": [asdict(report) for report in reports],
        }
        write_atomic(folder / "training.json", json.dumps(summary, indent=2))
    return reports
