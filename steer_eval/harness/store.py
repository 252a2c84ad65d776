"""The model's answers on disk, found by content, so that a rerun computes only what is missing."""

import hashlib
import json
import queue
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from steer_eval.engine.requests import Answer, Request
from steer_eval.errors import SteerEvalError

FORMAT = 1
_GATHERED_SECONDS = 0.5
Stored = tuple[str, bytes, Answer]
"""A steering's fingerprint, a request's key, and the answer."""


def request_key(request: Request) -> bytes:
    return _digest(repr(request))


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]


class AnswerStore:
    """A SQLite file. Steerings go by their fingerprints, and each write is one transaction."""

    def __init__(self, path: str | Path, model_identity: str) -> None:
        self.path, self.model_identity = Path(path).expanduser(), model_identity
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._connection() as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise SteerEvalError(f"{self.path} has format {version}; upgrade steer-eval to read it")
            if version == 0:
                database.execute(
                    "CREATE TABLE IF NOT EXISTS answers "
                    "(owner BLOB, request BLOB, answer TEXT, PRIMARY KEY (owner, request)) WITHOUT ROWID"
                )
                database.execute(f"PRAGMA user_version = {FORMAT}")

    def read(self, steering: str, requests: Iterable[bytes]) -> dict[bytes, Answer]:
        owner, found = _digest(self.model_identity + steering), {}
        with self._connection() as database:
            database.execute("BEGIN")
            for request in requests:
                query = "SELECT answer FROM answers WHERE owner = ? AND request = ?"
                if row := database.execute(query, (owner, request)).fetchone():
                    answer = json.loads(row[0])
                    found[request] = None if answer is None else tuple(answer)
        return found

    def write(self, answers: Iterable[Stored]) -> None:
        with self._connection() as database:
            rows = (
                (_digest(self.model_identity + name), request, json.dumps(answer))
                for name, request, answer in answers
            )
            database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", rows)

    @contextmanager
    def writing(self) -> Iterator[Callable[[Iterable[Stored]], None]]:
        """A `write` that waits for the disk only once. A thread stores what comes later, twice a second."""
        waiting: queue.SimpleQueue[list[Stored]] = queue.SimpleQueue()
        ending, begun = threading.Event(), False

        def keep_storing() -> None:
            last = False
            while not last:
                last = ending.wait(_GATHERED_SECONDS)
                if answers := [each for _ in range(waiting.qsize()) for each in waiting.get()]:
                    self.write(answers)

        def write(answers: Iterable[Stored]) -> None:
            nonlocal begun
            if storing.done():
                storing.result()
            (waiting.put if begun else self.write)(list(answers))
            begun = True

        with ThreadPoolExecutor(1) as thread:
            try:
                storing = thread.submit(keep_storing)
                yield write
            finally:
                ending.set()
        storing.result()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                yield database
        except sqlite3.Error as error:
            damaged = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
            advice = (
                "It is damaged: move it away, and its answers are computed again"
                if damaged
                else "Answers stored before this are kept; if the disk is full, free some space and run again"
            )
            raise SteerEvalError(f"{self.path}: {error}. {advice}") from None
