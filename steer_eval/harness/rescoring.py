"""Make a task quick to score many times over. lm-eval compiles a template at every use."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def _copied(value: Any) -> Any:
    """`copy.deepcopy`, several times quicker on what JSON can hold."""
    if type(value) is dict:
        return {key: each if type(each) is str else _copied(each) for key, each in value.items()}
    if type(value) is list:
        return [each if type(each) is str else _copied(each) for each in value]
    return value if value is None or type(value) in (int, float, bool) else copy.deepcopy(value)


class _Documents:
    """Hands out a new copy of each document, since a task's metrics may change the one that they get."""

    def __init__(self) -> None:
        self._current: tuple[int, Any] = -1, None

    def each(self, documents: Iterable[tuple[int, Any]], **_: Any) -> Iterator[tuple[int, Any]]:
        for doc_id, doc in documents:
            self._current = doc_id, _copied(doc)
            yield self._current

    def once_each(self, method: Callable[..., Any]) -> Callable[..., Any]:
        values: dict[int, Any] = {}

        def remembered(doc: Any, *args: Any, **kwargs: Any) -> Any:
            doc_id, current = self._current
            if args or kwargs or doc is not current:
                return method(doc, *args, **kwargs)
            if doc_id not in values:
                values[doc_id] = method(doc)
            return copy.copy(values[doc_id])

        return remembered


def for_rescoring(task: Any) -> Any:
    """A copy of a task whose requests are built, which keeps all that does not depend on the responses."""
    task, config, docs = copy.copy(task), task.dump_config(), task.eval_docs
    task.build_all_requests = lambda **_: None
    task.dump_config = lambda: _copied(config)
    setattr(task, "test_docs" if task.has_test_docs() else "validation_docs", lambda: docs)
    task.documents = _Documents()
    for name in ("doc_to_text", "doc_to_target", "doc_to_choice"):
        if hasattr(task, name):
            setattr(task, name, task.documents.once_each(getattr(task, name)))
    return task


def filter_and_forget_documents(task: Any) -> None:
    """Stands in for `apply_filters`. After it, lm-eval uses a request's document only for a slow hash."""
    type(task).apply_filters(task)
    for instance in task.instances:
        instance.doc = None
