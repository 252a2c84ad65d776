"""The record of which figures and tables in a folder `report --export` wrote."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, StringConstraints, ValidationError

from steer_eval.errors import SteerEvalError
from steer_eval.userfiles import read_text

RECORD = ".exports.json"


class Exports(BaseModel):
    """A name alone would not tell our files from the user's."""

    format: Literal[1] = 1
    sha256: dict[Annotated[str, StringConstraints(pattern=r"^(figures|tables)/[\w.+-]+$")], str]


def recorded_exports(output: Path) -> dict[str, str]:
    if not (output / RECORD).exists():
        return {}
    try:
        return Exports.model_validate_json(read_text(output / RECORD)).sha256
    except ValidationError:
        raise SteerEvalError(
            f"{output / RECORD} is damaged or from another version, so earlier exports cannot be told from "
            "your own files; remove it and those exports, or name another folder"
        ) from None
