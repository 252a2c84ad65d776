"""Where in its sequence each forward pass of a model lies."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

import torch
from torch import Tensor


def _is_cache(value: Any) -> bool:
    """A cache is known by what it is: its name differs by model and by release of transformers."""
    return hasattr(value, "get_seq_length")


def _length_of(value: Any) -> int:
    """The positions that a key-value cache holds; 0 for anything else, such as a recurrent state."""
    # The cache's own answer is its first layer's, which in a hybrid model may hold no keys.
    for part in (value, *getattr(value, "layers", ())):
        with suppress(ValueError):
            if _is_cache(part) and (length := int(part.get_seq_length())):
                return length
    return 0


def _width(*candidates: Any) -> int:
    return next((each.shape[1] for each in candidates if isinstance(each, Tensor)), 1)


class Passes:
    """Follows a decoder's passes.

    `prompt_length` counts the prompt's columns, padding included, for all rows or for each. By default
    the prompt is what `generate` was given, or else the input of the pass that starts a sequence.
    """

    def __init__(self, prompt_length: int | Tensor | None) -> None:
        self._known = prompt_length is not None
        self._prompt = torch.as_tensor(0 if prompt_length is None else prompt_length)
        self._end = 0
        self._states: list[Any] = []

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        """Take the prompt from each call of `generate`, whose first pass may hold more than it, or less."""
        if self._known or not hasattr(model, "generate"):
            yield
            return
        plain, own = model.generate, "generate" in vars(model)

        @wraps(plain)
        def generate(*args: Any, **kwargs: Any) -> Any:
            if self._known:
                return plain(*args, **kwargs)
            names = ("attention_mask", "inputs_embeds", "input_ids", "inputs")
            self._prompt, self._known = torch.tensor(_width(*map(kwargs.get, names), *args[:1])), True
            try:
                return plain(*args, **kwargs)
            finally:
                self._known = False

        model.generate = generate
        try:
            yield
        finally:
            del model.generate
            if own:
                model.generate = plain

    def generated(self, args: tuple, kwargs: Mapping[str, Any]) -> Tensor:
        """For the pass with these arguments, which positions [rows, positions] predict the continuation."""
        given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        rows, width = next(value for value in given if value is not None).shape[:2]
        arguments = [*args, *kwargs.values()]
        goes_on = any(value is state for value in arguments for state in self._states)
        start = self._end if goes_on else max(map(_length_of, arguments))
        if start == 0 and not self._known:
            self._prompt = torch.tensor(width)
        self._end, self._states = start + width, list(filter(_is_cache, arguments))
        return (torch.arange(start, self._end) >= self._prompt.cpu().view(-1, 1) - 1).expand(rows, -1)

    def returned(self, output: Any) -> None:
        """A recurrent state has no length, so a pass that is handed it again goes on from this one's end."""
        values = [*self._states, *(output.values() if isinstance(output, Mapping) else output)]
        self._states = [v for v in values if not (v is None or isinstance(v, Tensor) or _length_of(v))]
