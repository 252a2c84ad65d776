"""Tiny random SAEs, saved by sae-lens itself."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.models import WIDTH


def tiny_sae(site, d_in=WIDTH, d_sae=64, architecture="standard", seed=0, metadata=None, **settings):
    """A sae-lens SAE. No bias is zero and no decoder row has unit length, so leaving one out shows."""
    from sae_lens import SAE
    from sae_lens.saes.sae import SAEMetadata

    if architecture.endswith("topk"):
        settings.setdefault("k", 8)
    metadata = SAEMetadata(hook_name=site, **(metadata or {})).to_dict()
    sae = SAE.from_dict(
        {"architecture": architecture, "d_in": d_in, "d_sae": d_sae, "metadata": metadata, **settings}
    )
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sae.named_parameters():
        values = 0.3 * torch.randn(parameter.shape, generator=generator)
        parameter.data = values.abs() if name == "threshold" else values
    return sae.requires_grad_(False)


def tiny_sae_folder(path, layers=(1, 2), d_in=WIDTH, hook="hook_resid_post", model_name=None, **settings):
    """Save an SAE for each layer as `path/layer_N`, and return the folder as text, for `sae=`.

    `settings` are those of `tiny_sae`, such as `d_sae=128` or `architecture="topk"`.
    """
    for layer in layers:
        metadata = {"model_name": model_name, **settings.get("metadata", {})}
        sae = tiny_sae(f"blocks.{layer}.{hook}", d_in, **{"seed": layer, **settings, "metadata": metadata})
        sae.save_model(Path(path) / f"layer_{layer}")
    return str(path)


def sparsify_folder(path, hookpoint="layers.1", d_in=WIDTH, **settings):
    """Save an SAE as the sparsify library does, under `path/hookpoint`, and return its tensors."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"encoder.weight": (2 * d_in, d_in), "encoder.bias": (2 * d_in,)}
    shapes |= {"W_dec": (2 * d_in, d_in), "b_dec": (d_in,)}
    tensors = {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    config = {"expansion_factor": 2, "normalize_decoder": True, "num_latents": 0, "k": 8, "d_in": d_in}
    folder = Path(path) / hookpoint
    folder.mkdir(parents=True)
    (folder / "cfg.json").write_text(json.dumps(config | settings))
    (folder.parent / "config.json").write_text(json.dumps({"model": "EleutherAI/pythia-70m"}))
    save_file(tensors, folder / "sae.safetensors")
    return tensors
