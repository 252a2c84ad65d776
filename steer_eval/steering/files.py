"""Reading a steering from any kind of file."""

from pathlib import Path

from steer_eval.steering.saved import read_saved
from steer_eval.steering.steering import Steering


def read_steering(path: Path) -> Steering:
    return read_saved(path)
