"""Keep credentials out of what is stored or shown."""

import re
from typing import Any

# Whole words only: `tokenizer`, `add_bos_token` and `prefix_token_id` are settings.
_SECRET_NAME = re.compile(
    r"(?i)(?:(?:use_)?auth_|hf_|hub_|api_|access_|bearer_|session_)?token"
    r"|(?:.*[_-])?(?:api[_-]?key|(?:access|secret|private)_key|secret|password|credentials?|authorization)"
    r"|key|headers?|extra_headers|default_headers|proxies|storage_options"
)
_URL = re.compile(r"(https?://)(?:[^/\s]*@)?([^\s?#]*)\S*")


def without_secrets(value: Any) -> Any:
    """JSON values, less each key that names a credential, and the password and query of each URL."""
    if isinstance(value, dict):
        return {
            key: without_secrets(each)
            for key, each in value.items()
            if not isinstance(each, str | dict) or not _SECRET_NAME.fullmatch(str(key))
        }
    if isinstance(value, list | tuple):
        return [without_secrets(each) for each in value]
    if isinstance(value, str) and (url := _URL.fullmatch(value)):
        return url[1] + url[2]
    return value
