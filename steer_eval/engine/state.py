"""Notice that a model has changed, so that nothing computed from the old one is used."""

from typing import Any

import torch
from torch import Tensor


def checksum(weight: Tensor) -> int | None:
    """The sum of the weight's bits, which any edit changes; None if it is offloaded or quantised.

    A version counter would miss the common edit through `.data`.
    """
    weight = weight.detach()
    if weight.is_meta or type(weight) is not Tensor:
        return None
    bits = weight.reshape(-1).view(torch.uint8)
    aligned = len(bits) % 8 == 0 and bits.storage_offset() % 8 == 0
    # A sum alone would miss values that only change places, so a sample is added.
    words = bits.view(torch.int64) if aligned else bits
    return hash((int(words.sum()), int(bits[:: len(bits) // 1024 | 1].sum())))


def state_of(model: Any) -> list[Any]:
    """Differs when the model's weights, adapters or hooks do."""
    state: list[Any] = [(id(weight), weight.dtype, checksum(weight)) for weight in model.parameters()]
    for module in model.modules():
        state += [*module._forward_hooks, *module._forward_pre_hooks]
        state += [vars(module).get("_disable_adapters"), vars(module).get("_active_adapter")]
    return state
