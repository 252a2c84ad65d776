"""Find lm-eval tasks by name. Indexing all of lm-eval's takes seconds, so it is done once, and only if needed."""

import copy
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory

from steer_eval.errors import SteerEvalError, did_you_mean
from steer_eval.harness.registration import TASKS_FOLDER, register


@functools.cache
def _index(include_defaults: bool) -> TaskManager:
    register()
    return TaskManager(include_path=TASKS_FOLDER, include_defaults=include_defaults)


def manager_for(
    tasks: Sequence[Any],
    metadata: Mapping[str, Any] | None = None,
    base: TaskManager | None = None,
    include_path: str | Path | None = None,
) -> TaskManager:
    """A manager that knows `tasks` and passes them `metadata`, on top of any that `base` has."""
    names = [task for task in tasks if isinstance(task, str) and not Path(task).is_file()]
    # The members of a group in the user's own file may be anywhere.
    complete = not any(_may_be_group(task) for task in tasks if task not in names)

    def indexed(include_defaults: bool) -> TaskManager:
        manager = copy.copy(_index(include_defaults))
        if include_path is not None:
            if not Path(include_path).is_dir():
                raise SteerEvalError(f"include_path {include_path} is not a folder")
            added = TaskManager(include_path=include_path, include_defaults=False)
            manager._index = {**manager.task_index, **added.task_index}
        return manager

    manager = copy.copy(base) if base else indexed(include_defaults=False)
    if not base and (include_path or not complete or not set(names) <= manager.task_index.keys()):
        manager = indexed(include_defaults=True)
    for name in names:
        if name not in manager.task_index:
            raise SteerEvalError(f"there is no task {name!r}{did_you_mean(name, manager.task_index)}")
    manager.metadata = {**(manager.metadata or {}), **(metadata or {})}
    manager._factory = TaskFactory(meta=manager.metadata)
    return manager


def _may_be_group(task: Any) -> bool:
    return "group" in task if isinstance(task, dict) else isinstance(task, str)
