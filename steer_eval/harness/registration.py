"""Makes lm-eval know `steered_hf`, the `language_id` filter and our tasks. Nothing heavy is imported."""

import functools
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from steer_eval.errors import SteerEvalError

_PACKAGE = Path(__file__).resolve().parents[1]
TASKS_FOLDER = _PACKAGE / "tasks" if (_PACKAGE / "tasks").is_dir() else _PACKAGE.parent / "tasks"
"""Inside the package in a wheel, beside it in a checkout.

`TaskManager(include_path=TASKS_FOLDER, include_defaults=False)` indexes our tasks alone, which is quick.
"""


def register() -> None:
    """What the start-up hook does, for an interpreter that ran no `.pth` file. Safe to repeat."""
    for name in _STEPS:
        after_import(import_module(name))


def after_import(module: ModuleType) -> None:
    """Waits for lm-eval's own module, since its built-ins load only into an empty registry."""
    _STEPS[module.__name__](module)


def _add_model(_: ModuleType) -> None:
    from lm_eval.api.registry import model_registry

    if "steered_hf" not in model_registry:
        model_registry.register("steered_hf", target="steer_eval.harness.model:SteeredHF")


def _add_filter(_: ModuleType) -> None:
    from lm_eval.api.registry import filter_registry

    if "language_id" not in filter_registry:
        filter_registry.register("language_id", target="steer_eval.harness.tasks.language:LanguageId")


@functools.cache
def _add_tasks(module: ModuleType) -> None:
    """Our folder counts among the defaults, before the user's, so the user's tasks override ours."""
    original = module.TaskManager.__init__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(self, *args, **kwargs)
        given = call.arguments.get("include_path")
        paths = list(given) if isinstance(given, list | tuple) else [given] if given else []
        if call.arguments.get("include_defaults", True) and TASKS_FOLDER not in [
            Path(p).resolve() for p in paths
        ]:
            call.arguments["include_path"] = [TASKS_FOLDER, *paths]
        original(*call.args, **call.kwargs)
        self.include_path = given

    module.TaskManager.__init__ = __init__
    if "lm_eval._cli" in sys.modules:
        sys.excepthook = functools.partial(_show_error, sys.excepthook)


def _show_error(otherwise: Callable[..., object], kind: type, error: BaseException, trace: Any) -> None:
    """Under the `lm_eval` command, our errors about input are one line, as under `steer-eval`."""
    if isinstance(error, SteerEvalError):
        sys.stderr.write(f"error: {error}\n")
    else:
        otherwise(kind, error, trace)


_STEPS: dict[str, Any] = {
    "lm_eval.models": _add_model,
    "lm_eval.filters": _add_filter,
    "lm_eval.tasks.manager": _add_tasks,
}
