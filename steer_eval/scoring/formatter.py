"""The formatter of Farhang et al.: a chat model that maps a free-form reply to one of the choices."""

import functools
import json
import re
from collections.abc import Sequence

from steer_eval.llm.client import ChatClient, Reply
from steer_eval.scoring.extraction import LETTERS, lettered

# Farhang et al., Appendix A.1.3, and the temperature of their Section 2.4.
PROMPT = (
    "You are a helpful assistant that extracts the multiple choice answer from another assistant's response. "
    "The other assistant will respond with the semantic answer, you will map it to the corresponding letter "
    "from the choices. Valid choices are: [{letters}, None]. Return just the capital letter. If the previous "
    "assistant did not provide a valid, extractable answer or provided a response not within the choices, "
    "return None. If it appears that the previous assistant made a mistake, do not correct it. "
    "The choices provided to the previous assistant are: {choices}. "
    "The previous assistant's response is: {response}"
)
TEMPERATURE = 0.7
MAX_TOKENS = 16
NO_ANSWER = -1
"""The formatter's own finding that the reply chooses nothing, unlike a formatter that failed."""


def format_replies(
    client: ChatClient, replies: Sequence[str], choices: Sequence[Sequence[str]]
) -> list[Reply[int]]:
    """The place of each reply's choice. All the questions have the same number of choices."""
    letters = LETTERS[: len(choices[0])]
    conversations = [
        [
            {
                "role": "user",
                "content": PROMPT.format(
                    letters=", ".join(letters),
                    choices=json.dumps(lettered(offered), ensure_ascii=False),
                    response=json.dumps(reply, ensure_ascii=False),
                ),
            }
        ]
        for reply, offered in zip(replies, choices, strict=True)
    ]
    parse = functools.partial(read_letter, letters=letters)
    return client.ask_all(conversations, parse, max_tokens=MAX_TOKENS, temperature=TEMPERATURE)


def read_letter(reply: str, letters: str) -> int | None:
    found = re.fullmatch(rf"\W*(?:([{letters}])|(?i:none))\W*", reply)
    if found is None:
        return None
    return letters.index(found[1]) if found[1] else NO_ANSWER
