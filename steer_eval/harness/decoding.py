"""What a task's `generation_kwargs` come to, on top of the checkpoint's own settings, as under `hf`."""

import json
import math
from typing import Any

from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs
from transformers import GenerationConfig

from steer_eval.engine.requests import Decoding
from steer_eval.errors import SteerEvalError, did_you_mean

_SAMPLING = {"temperature": (0, math.inf), "top_k": (0, math.inf), "top_p": (0, 1), "min_p": (0, 1)}
_REPRODUCED = {*_SAMPLING, "do_sample", "repetition_penalty", "eos_token_id"}
_WITHOUT_EFFECT = {
    *("bos_token_id", "pad_token_id", "use_cache", "cache_implementation", "transformers_version"),
    *("_from_model_config", "output_attentions", "output_hidden_states", "max_length", "max_new_tokens"),
}


def decoding_of(lm: HFLM, generation_kwargs: dict[str, Any]) -> Decoding:
    asked = dict(normalize_gen_kwargs(generation_kwargs, lm.max_gen_toks))
    stop = handle_stop_sequences(
        asked.pop("until"), lm.tok_decode(lm.eot_token_id, skip_special_tokens=False)
    )
    new_tokens = asked.pop("max_gen_toks")
    if not 0 < new_tokens < lm.max_length:
        raise SteerEvalError(f"max_gen_toks is {new_tokens}; this model takes 1 to {lm.max_length - 1}")
    known = GenerationConfig().to_dict()
    for name in asked.keys() - known.keys():
        hint = did_you_mean(name, [*known, "until", "max_gen_toks"])
        raise SteerEvalError(f"unknown generation setting {name!r}{hint}")

    defaults = GenerationConfig._get_default_generation_params()
    checkpoint = {
        name: value for name, value in lm.model.generation_config.to_dict().items() if value is not None
    }
    settings = {**defaults, **checkpoint, "temperature": 0.0, **asked}
    others = {
        name: settings[name]
        for name in settings.keys() & known.keys() - _REPRODUCED - _WITHOUT_EFFECT
        if settings[name] not in (None, defaults.get(name))
    }
    eos = settings.get("eos_token_id")
    return Decoding(
        max_new_tokens=new_tokens,
        eos=() if eos is None else tuple(eos) if isinstance(eos, list) else (eos,),
        stop=tuple(stop),
        repetition_penalty=float(settings["repetition_penalty"] or 1),
        beyond_engine=json.dumps(asked | others, sort_keys=True) if others or "max_length" in asked else "",
        **(_sampling(settings) if settings["do_sample"] else {}),
    )


def _sampling(settings: dict[str, Any]) -> dict[str, Any]:
    chosen = {name: float(settings[name]) for name in _SAMPLING if settings.get(name) is not None}
    for name, value in chosen.items():
        low, high = _SAMPLING[name]
        if not low <= value <= high:
            raise SteerEvalError(f"{name} is {value:g}; it must lie between {low} and {high}")
    if not chosen.get("temperature"):
        raise SteerEvalError("do_sample needs a temperature above 0")
    return {**chosen, "top_k": int(chosen.get("top_k", 0))}
