"""Notice that a model has changed, so that nothing computed from the old one is used."""

from typing import Any

import torch
from torch import Tensor


def checksum(weight: Tensor) -> tuple[int, int] | None:
    """The sum of the weight's bits, which any edit changes; None if it is offloaded or quantised.

    A version counter would miss the common edit through `.data`.
    """
    weight = weight.detach()
    if weight.is_meta or type(weight) is not Tensor:
        return None
    bits = weight.reshape(-1).view(torch.uint8)
    if len(bits) % 8 or bits.storage_offset() % 8:
        bits = torch.cat([bits, bits.new_zeros(-len(bits) % 8)])
    # A sum alone would miss values that only change places, so a sample is added.
    words = bits.view(torch.int64)
    return int(words.sum()), int(bits[:: len(bits) // 1024 | 1].sum())


def adapters_in_force(model: Any) -> list[tuple[Any, Any]]:
    """For each layer with PEFT adapters, whether they are off, and which are active."""
    layers = (vars(module) for module in model.modules())
    return [
        (own.get("_disable_adapters"), own["_active_adapter"]) for own in layers if "_active_adapter" in own
    ]


def state_of(model: Any) -> list[Any]:
    """Differs when the model's weights, adapters or hooks do."""
    weights = [(id(weight), weight.dtype, checksum(weight)) for weight in model.parameters()]
    hooks = [
        key for module in model.modules() for key in (*module._forward_hooks, *module._forward_pre_hooks)
    ]
    return [weights, hooks, adapters_in_force(model)]
