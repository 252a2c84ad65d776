"""What a model is, by content, for the keys of stored answers."""

import hashlib
import json
from typing import Any

import torch

_SAMPLED = 4096
_NOT_CONTENT = ("_name_or_path", "transformers_version")


def model_identity(model: Any) -> str:
    """A hash of the configuration, the dtypes, and values spread evenly over every weight."""
    settings = [model.config, *getattr(model, "peft_config", {}).values()]
    plain = [{k: v for k, v in each.to_dict().items() if k not in _NOT_CONTENT} for each in settings]
    text = json.dumps(plain, sort_keys=True, default=lambda v: sorted(v) if isinstance(v, set) else str(v))
    digest = hashlib.sha256(text.encode())
    for name, weight in model.named_parameters():
        digest.update(f"{name}{weight.dtype}{tuple(weight.shape)}".encode())
        if weight.is_meta or type(weight.detach()) is not torch.Tensor:
            # Offloaded, or in a quantiser's own layout: the checkpoint's name has to do.
            digest.update(f"{model.config._name_or_path}{getattr(model.config, '_commit_hash', '')}".encode())
        else:
            sample = weight.detach().flatten()[:: weight.numel() // _SAMPLED | 1]
            digest.update(sample.cpu().float().numpy().tobytes())
    return digest.hexdigest()
