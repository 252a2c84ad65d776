"""What a model is, by content, for the keys of stored answers."""

import hashlib
import json
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch.utils.weak import WeakTensorKeyDictionary

from steer_eval.engine.state import adapters_in_force, checksum

_NOT_CONTENT = ("_name_or_path", "transformers_version")
_QUANTISED = WeakTensorKeyDictionary()


def model_identity(model: Any) -> str:
    """A hash of the configuration, the adapters in force, and every weight's dtype and checksum."""
    settings = [model.config, *getattr(model, "peft_config", {}).values()]
    plain = [{k: v for k, v in each.to_dict().items() if k not in _NOT_CONTENT} for each in settings]
    text = json.dumps(plain, sort_keys=True, default=lambda v: sorted(v) if isinstance(v, set) else str(v))
    digest = hashlib.sha256(f"{text}{adapters_in_force(model)}".encode())
    for name, weight in model.named_parameters():
        digest.update(_QUANTISED.get(weight) or _checksums(model, name, weight))
    return digest.hexdigest()


def note_quantised_weights(model: Any) -> None:
    """Call before the first forward pass, in which a quantiser may repack its weights for the device."""
    for name, weight in model.named_parameters():
        if type(weight) is not torch.nn.Parameter and weight not in _QUANTISED:
            _QUANTISED[weight] = _checksums(model, name, weight)


def _checksums(model: Any, name: str, weight: torch.Tensor) -> bytes:
    sums = "".join(str(checksum(tensor)) for tensor in _content(model, name, weight))
    return f"{name}{weight.dtype}{tuple(weight.shape)}{sums}".encode()


def _content(model: Any, name: str, weight: torch.Tensor) -> list[torch.Tensor]:
    """Plain tensors that hold a weight, also where it is offloaded or in a quantiser's own layout."""
    plain = type(weight) is torch.nn.Parameter
    if plain and not weight.is_meta:
        return [weight.detach()]
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    with align_module_device(module):
        # A quantiser saves its scales beside the weight.
        stored = [getattr(module, attribute)] if plain else module.state_dict().values()
        return [part for value in stored for part in _unwrapped(value)]


def _unwrapped(tensor: Any) -> list[torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):
        return [part for key in tensor.__tensor_flatten__()[0] for part in _unwrapped(getattr(tensor, key))]
    return [tensor.detach().as_subclass(torch.Tensor)] if isinstance(tensor, torch.Tensor) else []
