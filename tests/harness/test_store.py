import threading

import pytest

from steer_eval.errors import SteerEvalError
from steer_eval.harness.store import AnswerStore

KEYS = [bytes([number]) for number in range(3)]


@pytest.fixture
def store(tmp_path):
    return AnswerStore(tmp_path / "answers.sqlite", "model")


def test_answers_reach_the_disk_without_waiting_for_later_ones(store):
    stored, plain = threading.Semaphore(0), store.write
    store.write = lambda answers: (plain(answers), stored.release())
    with store.writing() as write:
        for count, key in enumerate(KEYS, 1):
            write([("steering", key, (count,))])
            assert stored.acquire(timeout=60)
            assert len(store.read("steering", KEYS)) == count


def test_an_interruption_keeps_every_answer_before_it(store):
    with pytest.raises(KeyboardInterrupt), store.writing() as write:
        for key in KEYS:
            write([("steering", key, (1, 2))])
        raise KeyboardInterrupt
    assert store.read("steering", KEYS) == dict.fromkeys(KEYS, (1, 2))


def test_a_failed_write_is_an_error(store):
    with pytest.raises(SteerEvalError, match="damaged"), store.writing() as write:
        write([("steering", KEYS[0], (1,))])
        store.path.write_bytes(b"not a database" * 100)
        write([("steering", KEYS[1], (1,))])
