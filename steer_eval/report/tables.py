"""A table as Markdown, CSV and LaTeX, in which text stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from steer_eval.report import wording
from steer_eval.study.record import Interval


@dataclass(frozen=True)
class Estimate:
    """A cell with an interval. A column holds only these, or none."""

    interval: Interval | None
    metric: str
    signed: bool = False


Cell = str | int | float | Estimate


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


class Export(NamedTuple):
    """One line for each row, so that the page can export the rows that it shows, in their order."""

    head: str
    lines: list[str]
    foot: str = ""

    @property
    def text(self) -> str:
        return self.head + "".join(self.lines) + self.foot


def as_markdown(table: Table) -> Export:
    def line(cells: Iterable[Cell]) -> str:
        texts = (re.sub(r"[\\`*_\[\]<>|&$~]|:(?=//)|(?<=www)\.|@", r"\\\g<0>", c) for c in _texts(cells))
        return f"| {' | '.join(texts)} |\n"

    return Export(line(table.header) + "|---" * len(table.header) + "|\n", list(map(line, table.rows)))


_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "−": "$-$", "–": "--"}
    # After a line's `\\`, these would be read as its argument.
    | {"[": "{[}", "*": "{*}"}
)


def as_latex(table: Table) -> Export:
    def line(cells: Iterable[Cell]) -> str:
        return " & ".join(text.translate(_LATEX) for text in _texts(cells)) + " \\\\\n"

    columns = "".join("l" if isinstance(cell, str) else "r" for cell in _first(table))
    head = f"% Needs booktabs.\n\\begin{{tabular}}{{{columns}}}\n\\toprule\n{line(table.header)}\\midrule\n"
    return Export(head, list(map(line, table.rows)), "\\bottomrule\n\\end{tabular}\n")


def as_csv(table: Table) -> Export:
    """At full precision, with each interval's ends in their own columns."""

    def line(cells: Iterable[Cell]) -> str:
        buffer = io.StringIO()
        values = (value for cell in cells for value in _csv_values(cell))
        csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerow(values)
        return buffer.getvalue()

    header = [
        name + end
        for name, cell in zip(table.header, _first(table), strict=True)
        for end in (("", " low", " high") if isinstance(cell, Estimate) else ("",))
    ]
    # Without the byte-order mark, Excel reads UTF-8 as the system's code page.
    return Export("\ufeff" + line(header), list(map(line, table.rows)))


FORMATS: dict[str, Callable[[Table], Export]] = {"md": as_markdown, "csv": as_csv, "tex": as_latex}


def _first(table: Table) -> Sequence[Cell]:
    return table.rows[0] if table.rows else table.header


def _csv_values(cell: Cell) -> list[str | float | None]:
    if isinstance(cell, Estimate):
        interval = cell.interval or Interval(value=None)
        return [interval.value, interval.low, interval.high]
    if isinstance(cell, str) and re.match(r"[\t\r\n]|\s*[-=+@＝＋－＠]", cell):
        return ["'" + cell]
    return [cell]


def _texts(cells: Iterable[Cell]) -> list[str]:
    return [re.sub(r"[\s\x00-\x1f\x7f]+", " ", _text(cell)) for cell in cells]


def _text(cell: Cell) -> str:
    if not isinstance(cell, Estimate):
        return f"{cell:.4g}" if isinstance(cell, float) else str(cell)
    if cell.interval is None:
        return "–"
    ends = wording.span(cell.interval, cell.metric, cell.signed)
    return wording.figure(cell.interval.value, cell.metric, cell.signed) + f" ({ends})" * bool(ends)
