"""Log-likelihoods of continuations, with logits only at the tokens that predict one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from steer_eval.engine.forward import PartialModel
from steer_eval.engine.limits import rows_in_cache
from steer_eval.engine.packing import packs
from steer_eval.engine.prefill import Prefill
from steer_eval.engine.requests import Likelihood
from steer_eval.engine.sampling import likeliest


@dataclass(frozen=True)
class Scored:
    """Some steerings on some requests. The tensors are [steerings, requests]."""

    steerings: list[int]
    requests: list[int]
    log_likelihood: Tensor
    greedy: Tensor


def score_likelihoods(prefill: Prefill, requests: Sequence[Likelihood]) -> Iterator[Scored]:
    """Every steering on every request. The sums keep their graph where gradients are on."""
    device, limits = prefill.model.model.device, prefill.limits
    asking = defaultdict(list)
    for index, request in enumerate(requests):
        asking[prefill.input_of(request)].append(index)

    for pack in packs(asking, limits.tokens, limits.rows, device):
        members = [(index, path) for item, path in pack.paths.items() for index in asking[item]]
        indices = [index for index, _ in members]
        lengths = [len(requests[index].continuation) for index in indices]
        predicting = np.concatenate([path[-n:] for (_, path), n in zip(members, lengths, strict=True)])
        wanted, slots = (torch.from_numpy(array) for array in np.unique(predicting, return_inverse=True))
        targets = torch.tensor([token for index in indices for token in requests[index].continuation])
        owners = torch.arange(len(indices)).repeat_interleave(torch.tensor(lengths))

        for some, hidden in prefill.run(pack, range(len(prefill.steerings)), wanted.to(device)):
            log_probs, is_top = _token_scores(
                prefill.model, hidden, slots, targets, max(1, limits.tokens // 8)
            )
            totals = torch.zeros(len(some), len(indices), dtype=torch.float64)
            misses = totals.index_add(1, owners, (~is_top).double())
            yield Scored(some, indices, totals.index_add(1, owners, log_probs.double()), misses == 0)


def _token_scores(
    model: PartialModel, hidden: Tensor, slots: Tensor, targets: Tensor, at_once: int
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability at its slot of `hidden`, and whether greedy decoding takes it."""
    steerings, width = hidden.shape[:2]
    rows, order = (torch.arange(steerings)[:, None] * width + slots).flatten().sort()
    tokens = targets.repeat(steerings)[order]
    starts = torch.arange(0, steerings * width, at_once)
    cuts = torch.searchsorted(rows, starts[1:])
    parts = zip(
        hidden.flatten(0, 1).split(at_once),
        (rows % at_once).to(hidden.device).tensor_split(cuts),
        tokens.to(hidden.device).tensor_split(cuts),
        strict=True,
    )
    log_probs, is_top = [], []
    for part, row, token in parts:
        logits = model.logits(part).to(part.device)
        normalisers, tops = [], []
        for some in logits.split(rows_in_cache(logits)):
            normalisers.append(some.float().logsumexp(-1))
            tops.append(likeliest(some.detach())[1])
        log_probs.append(logits[row, token].float() - torch.cat(normalisers)[row])
        is_top.append(token == torch.cat(tops)[row])
    back = order.argsort()
    return torch.cat(log_probs).cpu()[back].view(steerings, -1), torch.cat(is_top).cpu()[back].view(
        steerings, -1
    )
