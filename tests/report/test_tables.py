import csv
import io
import re

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from steer_eval.report.tables import Estimate, Table, as_csv, as_latex, as_markdown
from steer_eval.study.record import Interval

TEXTS = st.text(st.sampled_from(list("=+-@ \t\r\n\"',;|\\`*_[]()<>&$%#{}~^!:/.a日ع")), max_size=12)
GAIN = Estimate(Interval(value=-1 / 3, low=-0.5, high=None), "acc", signed=True)
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


@seeded
@given(TEXTS)
def test_csv_keeps_text_and_numbers_and_starts_no_formula(text):
    written = as_csv(Table(["name", "gain"], [[text, GAIN]])).text.encode().decode("utf-8-sig")
    header, (cell, *numbers) = csv.reader(io.StringIO(written, newline=""))
    assert header == ["name", "gain", "gain low", "gain high"]
    assert numbers == [repr(-1 / 3), "-0.5", ""]
    assert cell in (text, "'" + text)
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))


@seeded
@given(TEXTS)
def test_a_markdown_parser_reads_a_cell_as_its_plain_text(text):
    tokens = (
        MarkdownIt()
        .enable(["table", "strikethrough"])
        .parse(as_markdown(Table(["a", "b"], [[text, 1]])).text)
    )
    cell, number = [token.children for token in tokens if token.type == "inline"][2:]
    assert {child.type for child in cell} <= {"text"}
    assert "".join(child.content for child in cell) == " ".join(text.split())
    assert number[0].content == "1"


@seeded
@given(TEXTS)
def test_latex_has_no_special_character_but_its_own_escapes(text):
    (line,) = as_latex(Table(["a"], [[text]])).lines
    rest = re.sub(r"\\[&%$#_{}]|\\text[a-z]+\{\}|\{[\[*]\}", "", line.removesuffix(" \\\\\n"))
    assert not set(rest) & set("\\&%$#_{}~^<>|[*\n")


def test_a_latex_table_in_full():
    gain = Estimate(Interval(value=0.25, low=-0.1, high=0.6), "acc", signed=True)
    assert as_latex(Table(["Task", "Gain"], [["a_b \\input{x}", gain]])).text.splitlines()[1:] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Task & Gain \\",
        r"\midrule",
        r"a\_b \textbackslash{}input\{x\} & +0.250 ($-$0.100 to +0.600) \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
