"""Whether a continuation has ended."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from steer_eval.engine.requests import Decoding


class Stopper:
    """Ends a row at an end token, at its length, or once its text holds a stop string."""

    def __init__(self, decoding: Decoding, tokenizer: Any) -> None:
        self.decoding, self.tokenizer = decoding, tokenizer
        self._stops = [stop for stop in decoding.stop if stop]
        self._lookback = max((len(stop.encode()) for stop in self._stops), default=0) + 2
        self._may_complete = cache(self._may_complete_a_stop)

    def __call__(self, tokens: Sequence[int]) -> bool:
        """Asked after each new token."""
        if tokens[-1] in self.decoding.eos or len(tokens) >= self.decoding.max_new_tokens:
            return True
        if not (self._stops and self._may_complete(tokens[-1])):
            return False
        tail = self.tokenizer.decode(tokens[-self._lookback :])
        return any(stop in tail for stop in self._stops)

    def _may_complete_a_stop(self, token: int) -> bool:
        # On its own a token may lose a leading space, or be only part of a character.
        text = " " + self.tokenizer.decode([token])
        return any(stop[-1] in text or ("\ufffd" in text and not stop[-1].isascii()) for stop in self._stops)
