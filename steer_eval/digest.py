"""Names by content."""

import hashlib
import json
import re
from typing import Any

from pydantic import BaseModel


def digest(*parts: Any) -> str:
    """A hash of JSON values, options and functions that is the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_plain).encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if callable(value):
        return getattr(value, "__qualname__", type(value).__name__)
    return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x\w+", "", str(value))
