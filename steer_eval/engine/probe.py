"""Try the engine's layouts on a model against its ordinary forward pass, before they are trusted."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from steer_eval.engine.attention import PackedLayout
from steer_eval.engine.forward import PartialModel
from steer_eval.engine.limits import is_out_of_memory
from steer_eval.engine.packing import packs
from steer_eval.engine.requests import Input
from steer_eval.steering.hooks import RowHooks, tap
from steer_eval.steering.sites import Location, unwrapped


@dataclass(frozen=True)
class Probe:
    obstacle: str | None = None
    """Why the engine cannot run this model, if it cannot."""
    token_bytes: int = 0
    """The key-value cache that one token takes."""


@torch.no_grad()
def probe(model: PartialModel) -> Probe:
    whole = unwrapped(model.model)
    if not getattr(whole, "_supports_attention_backend", False) or getattr(whole, "_is_stateful", False):
        return Probe("its blocks do not use transformers' attention interface")
    if rescaled_rotaries(whole):
        return Probe("its rotary embedding depends on the length of the batch")
    try:
        return _compare(model)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return Probe(f"{type(error).__name__}: {error}")


def rescaled_rotaries(model: Any) -> list[Any]:
    """The rotary embeddings that change with the length of their input."""
    kinds = {module: str(getattr(module, "rope_type", "")) for module in model.modules()}
    return [module for module, kind in kinds.items() if "dynamic" in kind or "longrope" in kind]


def _compare(model: PartialModel) -> Probe:
    """Run a small tree in two halves; its last branch must not notice the others."""
    device, count = model.model.device, len(model.blocks)
    branches = [Input(tokens, 0) for tokens in ((5, 6, 7, 8, 9), (5, 6, 7, 10, 11), (5, 6, 7, 12, 13))]
    outputs: list[Tensor] = []
    with tap(Location(model.blocks[-1], "output"), outputs.append):
        logits = model.model(input_ids=torch.tensor([branches[-1].tokens], device=device)).logits[0]
    (pack,) = packs(branches, 64, 64, device)
    seen: list[tuple[int, int]] = []

    def record(layer: int, key: Tensor, value: Tensor) -> None:
        seen.append((layer, (key.nbytes + value.nbytes) // len(pack)))

    layout, depth = PackedLayout(pack, record), max(1, count // 2)
    wanted = torch.from_numpy(pack.paths[branches[-1]]).to(device)
    with model.running():
        below = model.lower(layout, [depth])[depth]
        hidden = model.upper(layout, RowHooks(model.model, [None]), below, depth, wanted)[0]
        # Checked apart, since half precision rounds large logits, such as GPT-2's, too coarsely to compare.
        pairs = (hidden, outputs[0][0]), (model.logits(outputs[0][0]), logits)

    if [layer for layer, _ in seen] != list(range(count)):
        return Probe("not every block attends exactly once")
    if not all(agree(found, expected, model.autocast or model.model.dtype) for found, expected in pairs):
        return Probe("it gives other results on packed inputs")
    return Probe(token_bytes=sum(size for _, size in seen))


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """By each token's median, which a few huge dimensions cannot hide a difference behind."""
    if found.shape != expected.shape:
        return False
    gap, size = (each.float().abs().median(-1).values for each in (found - expected, expected))
    return bool((gap <= (1e-3 if dtype == torch.float32 else 0.1) * size).all())
