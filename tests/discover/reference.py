"""Activations one text at a time, through plain hooks."""

import torch

from steer_eval.data.parallel import load_parallel

LANGUAGES = ("en", "de", "zh")
SMALL = {"corpus": "sample", "languages": LANGUAGES, "sentences": 6}


def small_corpus():
    return {
        language: texts[::25] for language, texts in load_parallel("sample", LANGUAGES, "dev").texts.items()
    }


def outputs(lm, text, modules):
    """Each module's `[token, width]`, the start token first."""
    seen = {}

    def keep(module, inputs, output):
        seen[module] = (output[0] if isinstance(output, tuple) else output)[0].clone()

    handles = [module.register_forward_hook(keep) for module in modules]
    with torch.no_grad():
        lm.model(torch.tensor([[lm.prefix_token_id, *lm.tokenizer.encode(text, add_special_tokens=False)]]))
    for handle in handles:
        handle.remove()
    return [seen[module] for module in modules]
