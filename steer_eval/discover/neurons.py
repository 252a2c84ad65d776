"""Language neurons (Kojima et al. 2024, arXiv:2404.02431)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from steer_eval.discover.average_precision import average_precision
from steer_eval.discover.corpus import evenly_spaced
from steer_eval.discover.spread import Recording
from steer_eval.errors import SteerEvalError
from steer_eval.progress import OnProgress, silent
from steer_eval.steering.edits import Neurons
from steer_eval.steering.sites import blocks, unwrapped

MAX_TOKENS = 256
"""Kojima et al. drop longer texts."""


def neuron_sites(model: Any) -> list[str]:
    """Every linear map in the blocks. Each value that one puts out is a neuron."""
    inside = set(_linear_maps(blocks(model)))
    return [name for name, module in unwrapped(model).named_modules() if module in inside]


def _linear_maps(module: torch.nn.Module) -> list[torch.nn.Module]:
    """A layer with a PEFT adapter is one map, not its base and the adapter's two halves."""
    if isinstance(getattr(module, "base_layer", module), torch.nn.Linear | Conv1D):
        return [module]
    return [found for child in module.children() for found in _linear_maps(child)]


def neuron_texts(
    rows: Sequence[Sequence[int]], labels: Sequence[int], names: Sequence[str], count: int
) -> frozenset[int]:
    """The numbers of the tokenized texts that rank the neurons: `count` from each group."""
    chosen = []
    for group, name in enumerate(names):
        short = [text for text, row in enumerate(rows) if labels[text] == group and len(row) <= MAX_TOKENS]
        if not short:
            raise SteerEvalError(f"neurons: every {name} text is longer than {MAX_TOKENS} tokens")
        chosen += evenly_spaced(short, count)
    return frozenset(chosen)


def language_neurons(
    activations: Recording,
    sites: Sequence[str],
    labels: Sequence[int],
    targets: Sequence[int],
    count: int,
    on_progress: OnProgress = silent,
) -> list[tuple[tuple[Neurons, ...], float]]:
    """For each target, edits that fix its neurons, and the mean average precision of the highest.

    Its neurons are the `count` of highest average precision and the `count` of lowest. Each is fixed at
    the median of its mean responses to the target's texts.
    """
    precisions, medians = [], []
    on_progress("Ranking neurons", 0, len(sites))
    for done, site in enumerate(sites, 1):
        texts, means = activations.means(site)
        responses, groups = means.numpy(), np.array(labels, dtype=np.int64)[texts]
        precisions.append(average_precision(responses, groups, targets))
        medians.append(np.stack([np.median(responses[groups == target], axis=0) for target in targets]))
        on_progress("Ranking neurons", done, len(sites))

    found = []
    starts = np.cumsum([values.shape[1] for values in medians])[:-1]
    for slot, precision in enumerate(np.concatenate(precisions, axis=1)):
        order = np.argsort(-precision, kind="stable")
        chosen = np.zeros(len(order), dtype=bool)
        chosen[order[:count]] = chosen[order[-count:]] = True
        edits = tuple(
            Neurons(site, len(mask), tuple(np.flatnonzero(mask).tolist()), torch.tensor(values[slot, mask]))
            for site, values, mask in zip(sites, medians, np.split(chosen, starts), strict=True)
            if mask.any()
        )
        found.append((edits, float(precision[order[:count]].mean())))
    return found
