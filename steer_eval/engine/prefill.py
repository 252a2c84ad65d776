"""One pack under many steerings, with the blocks below each steering's first edit run once for all."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from steer_eval.engine.activations import ActivationCache, Activations, Name
from steer_eval.engine.attention import PackedLayout
from steer_eval.engine.forward import PartialModel
from steer_eval.engine.limits import Limits
from steer_eval.engine.packing import Pack
from steer_eval.engine.requests import Input, Request
from steer_eval.steering.hooks import RowHooks
from steer_eval.steering.steering import Steering

RecordKeys = Callable[[Sequence[int], int, Tensor, Tensor], None]
"""Receives steerings' indices, a layer, and its keys and values [steerings or 1, tokens, heads, width]."""


class Prefill:
    """Runs packs under `steerings`. With a `cache`, the shared activations also outlast the call."""

    def __init__(
        self,
        model: PartialModel,
        steerings: Sequence[Steering | None],
        limits: Limits,
        cache: ActivationCache | None,
    ) -> None:
        self.model, self.steerings, self.limits, self.cache = model, steerings, limits, cache
        self.depths = RowHooks(model.model, steerings).depths if cache or len(steerings) > 1 else [0]
        self._by_position = any(steering and steering.positions != "all" for steering in steerings)

    def input_of(self, request: Request) -> Input:
        """Where no steering tells the prompt from the rest, inputs can share more."""
        return request.input if self._by_position else Input(request.input.tokens, 0)

    def run(
        self, pack: Pack, members: Sequence[int], wanted: Tensor, record: RecordKeys | None = None
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield some of `members`, which index the steerings, and the last block's output at `wanted`."""
        by_depth = defaultdict(list)
        for member in members:
            by_depth[self.depths[member]].append(member)
        shared = self._shared(pack, set(by_depth) - {0}, with_keys=record is not None)
        at_once = max(1, min(self.limits.tokens // len(pack), self.limits.rows // len(pack.paths)))
        for depth, alike in by_depth.items():
            if record:
                for layer in range(depth):
                    record(alike, layer, shared["key", layer][None], shared["value", layer][None])
            for start in range(0, len(alike), at_once):
                some = alike[start : start + at_once]
                hooks = RowHooks(self.model.model, [self.steerings[member] for member in some])
                layout = PackedLayout(pack, record and partial(record, some))
                hidden = self.model.upper(layout, hooks, shared.get(("hidden", depth)), depth, wanted)
                hooks.require_called()
                yield some, hidden

    @torch.no_grad()
    def _shared(self, pack: Pack, depths: set[int], with_keys: bool) -> Activations:
        if not depths:
            return {}
        names: list[Name] = [("hidden", depth) for depth in depths]
        names += [(kind, layer) for layer in range(max(depths) * with_keys) for kind in ("key", "value")]
        if self.cache and (kept := self.cache.get(pack, names)):
            return kept

        found: Activations = {}

        def record(layer: int, key: Tensor, value: Tensor) -> None:
            found["key", layer], found["value", layer] = key[0].contiguous(), value[0].contiguous()

        for depth, hidden in self.model.lower(
            PackedLayout(pack, record if with_keys else None), depths
        ).items():
            found["hidden", depth] = hidden
        if self.cache:
            self.cache.put(pack, found, self.limits.kept_bytes)
        return found
