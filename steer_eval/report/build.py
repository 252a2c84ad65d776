"""`leaderboard.json` and `report.html`, from result folders."""

import json
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader

from steer_eval.study.record import FORMAT, Study
from steer_eval.userfiles import read_text, write_atomic


def build_report(folders: Sequence[Path], output: Path) -> Path:
    """Write both files into `output`, and return the page's path."""
    studies = [Study.model_validate_json(read_text(folder / "study.json")) for folder in folders]
    rows = [row for study in studies for row in study.rows]
    board = {"format": FORMAT, "rows": [json.loads(row.model_dump_json()) for row in rows]}
    write_atomic(output / "leaderboard.json", json.dumps(board, ensure_ascii=False, indent=1) + "\n")
    templates = Environment(loader=PackageLoader("steer_eval.report", "assets"), autoescape=True)
    write_atomic(output / "report.html", templates.get_template("page.html").render(rows=rows))
    return output / "report.html"
