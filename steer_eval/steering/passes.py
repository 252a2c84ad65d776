"""Where in its sequence each forward pass of a model lies."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor


def _length_of(value: Any) -> int | None:
    """The positions that a key-value cache holds; None for anything else, such as a recurrent state."""
    with suppress(AttributeError, ValueError):
        return int(value.get_seq_length())
    return None


class Passes:
    """Follows a decoder's passes. A cache is known by what it is: its name differs by model and release.

    `prompt_length` counts the prompt's columns, padding included, for all rows or for each. By default
    the prompt is the input of the pass that starts a sequence.
    """

    def __init__(self, prompt_length: int | Tensor | None) -> None:
        self._given = prompt_length is not None
        self._prompt = torch.as_tensor(0 if prompt_length is None else prompt_length)
        self._first = torch.empty(0)
        self._end = 0
        self._states: list[Any] = []

    def generated(self, args: tuple, kwargs: Mapping[str, Any]) -> Tensor:
        """For the pass with these arguments, which positions [rows, positions] predict the continuation."""
        given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        inputs = next(value for value in given if value is not None)
        start = self._start([*args, *kwargs.values()])
        if start == 0 and not self._given:
            # Without a cache, generate sends the whole sequence again, one token longer.
            if not (kwargs.get("use_cache") is False and inputs[:, :-1].equal(self._first.to(inputs.device))):
                self._prompt = torch.tensor(inputs.shape[1])
            self._first = inputs
        self._end = start + inputs.shape[1]
        generated = torch.arange(start, self._end) >= self._prompt.cpu().view(-1, 1) - 1
        return generated.expand(len(inputs), -1)

    def returned(self, output: Any) -> None:
        """A recurrent state has no length, so a pass that is handed it back goes on from this one's end."""
        values = output.values() if isinstance(output, Mapping) else output
        self._states = [v for v in values if not (v is None or isinstance(v, Tensor) or _length_of(v))]

    def _start(self, arguments: list[Any]) -> int:
        if any(value is state for value in arguments for state in self._states):
            return self._end
        return next(filter(None, map(_length_of, arguments)), 0)
