"""`steer-eval report`."""

from pathlib import Path
from typing import Annotated

import typer

from steer_eval.cli.console import out


def report(
    folders: Annotated[list[Path], typer.Argument(help="Studies, or folders from lm_eval --output_path.")],
    output: Annotated[
        Path | None,
        typer.Option(help="Where the report goes. Default: the one folder given, else runs/report."),
    ] = None,
    export: Annotated[
        bool, typer.Option(help="Also write figures as SVG and PDF, and tables as Markdown, CSV and LaTeX.")
    ] = False,
) -> None:
    """Build a leaderboard and a page from result folders."""
    from steer_eval.report.build import build_report

    page = build_report(folders, output or (folders[0] if len(folders) == 1 else Path("runs/report")), export)
    out.print(f"Wrote {page} and leaderboard.json{', figures/ and tables/' * export}", soft_wrap=True)
