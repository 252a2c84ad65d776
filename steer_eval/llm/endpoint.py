"""Where a named chat model is served, and which key may be sent there."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from steer_eval.errors import SteerEvalError

OPENAI_URL = "https://api.openai.com/v1"
OPENAI_KEY = "OPENAI_API_KEY"
OTHER_KEY = "STEER_EVAL_API_KEY"


@dataclass(frozen=True)
class Endpoint:
    model: str
    url: str
    key_env: str
    """The environment variable that the key is read from."""
    key: str = field(repr=False)
    """Empty for a server that gets none."""
    is_default: bool
    """Whether this is the server that the user's OPENAI_* variables are meant for."""

    @property
    def is_loopback(self) -> bool:
        return _is_loopback(self.url)

    def __str__(self) -> str:
        return f"{self.model} at {self.url}"


def resolve_endpoint(model: str, url: str | None = None, key_env: str | None = None) -> Endpoint:
    """With no `url`: OPENAI_BASE_URL, or else OpenAI. Only that server gets OPENAI_API_KEY unasked."""
    check_names(model, url, key_env)
    default = os.environ.get("OPENAI_BASE_URL", "").strip().rstrip("/") or OPENAI_URL
    url = base_url(default if url is None else url)
    variable = key_env or (OPENAI_KEY if url == default else OTHER_KEY)
    key = os.environ.get(variable, "").strip()
    if not key and (key_env or url == OPENAI_URL):
        raise SteerEvalError(f"{model} at {url} needs a key: set the environment variable {variable}")
    if not re.fullmatch(r"[!-~]*", key):
        raise SteerEvalError(f"{variable} holds a space or a character that no key has; set it again")
    if key and not key_env and url != default and url.startswith("http:") and not _is_loopback(url):
        raise SteerEvalError(
            f"{url} is not encrypted, so {variable} is not sent there unasked. "
            "Use https, unset the variable, or name it as key_env"
        )
    return Endpoint(model.strip(), url, variable, key, is_default=url == default)


def check_names(model: str, url: str | None, key_env: str | None) -> None:
    """All that can be checked without the environment or the network."""
    if not isinstance(model, str) or not model.strip():
        raise SteerEvalError(f"name a chat model, such as gpt-4.1-mini, not {model!r}")
    if key_env is not None:
        check_key_env(key_env)
    if url is not None:
        base_url(url)


def check_key_env(name: str) -> None:
    """No message repeats the name, since it may be the key itself. Some keys are capitals and digits."""
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(name)) or re.search(r"[A-Z0-9]{20}", str(name)):
        raise SteerEvalError(
            f"key_env takes the name of an environment variable, such as {OPENAI_KEY}: "
            "in capitals, with no $, and never the key"
        )


def base_url(url: str) -> str:
    """No message repeats the URL, since it may hold a secret."""
    try:
        parts = urlsplit(str(url).strip())
        well_formed = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        well_formed = False
    if "@" in str(url) or (well_formed and (parts.query or parts.fragment)):
        raise SteerEvalError(
            "the endpoint's URL holds credentials or a query, and results would record them. "
            f"Give the bare URL and put the key in {OTHER_KEY}"
        )
    if not well_formed:
        raise SteerEvalError("the endpoint's URL must look like https://HOST/v1 or http://127.0.0.1:8000/v1")
    return parts.geturl().rstrip("/").removesuffix("/chat/completions")


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
