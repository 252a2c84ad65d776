"""The start-up hook: lm-eval 0.4 loads no plugins, so this registers ours when it is imported.

It is installed as the top-level module `_steer_eval_startup`, which `startup.pth` runs in every
interpreter. So it imports only `sys`, and does nothing until lm-eval is imported. An editable
install copies it too: reinstall after a change here.
"""

import sys

# Importing typing would cost more than all the rest.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

WATCHED = ("lm_eval.models", "lm_eval.filters", "lm_eval.tasks.manager")


class _Finder:
    """Lets the other finders locate a watched module, and follows its execution with our registration."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in WATCHED:
            return None
        # Only later finders: an earlier one has declined already, or is itself delegating to us.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader)
                return spec
        return None


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._loader.exec_module(module)
        try:
            from steer_eval.harness.registration import after_import

            after_import(module)
        except Exception as error:  # lm-eval must keep working whatever is wrong with this package.
            import logging

            logging.getLogger("steer_eval").warning("steer-eval is not registered with lm-eval: %r", error)


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
