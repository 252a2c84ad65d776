import itertools
import math

import pytest

from steer_eval.data.mlqa import load_mlqa
from steer_eval.scoring.answers import answer_line, counted_if, gives_answer, rate
from steer_eval.scoring.formatter import NO_ANSWER, read_letter
from steer_eval.scoring.judge import read_verdict


@pytest.mark.parametrize(
    "answer, reference, language, expected",
    [
        ("Er wurde in Köln geboren.", "Köln,", "de", True),
        ("Ein LEUCHTTURM", "der Leuchtturm", "de", True),
        ("1871", "En 1871,", "es", True),
        ("40000 Taler", "40.000 Taler", "de", True),
        ("1 200 000", "1,200,000", "en", True),
        ("Es sind 2,5 Meter.", "2.5", "en", True),
        ("Er hatte Angst.", "Ang", "de", False),
        ("1987", "8", "de", False),
        ("8,5", "8", "de", False),
        ("8.000", "8", "de", False),
        ("25", "2,5", "de", False),
        ("It was a ship.", "A", "en", False),
        ("A", "A", "en", True),
        ("", "...", "en", False),
        ("他出生在上海市。", "上海", "zh", True),
        ("答案是 １８７１ 年。", "1871年", "zh", True),
        ("有12，345是别的数", "12", "zh", True),
        ("他在11月到达。", "1月", "zh", False),
        ("一共二十五年。", "五年", "zh", False),
        ("大约3万人。", "3", "zh", False),
        ("他们坐火车。", "火", "zh", False),
        ("答案是火。", "火", "zh", True),
    ],
)
def test_gives_answer(answer, reference, language, expected):
    assert gives_answer(answer, reference, language) is expected


def test_copying_the_question_or_the_passage_is_no_answer():
    question = "Was the tower red or white?"
    assert not gives_answer(question, "white", "en", [question])
    assert gives_answer(f"{question} White.", "white", "en", [question])
    assert not gives_answer("The tower was white. " + "Ships came from far away. " * 5, "white", "en")
    assert not gives_answer("塔是白色的。" + "许多船从远方驶来。" * 6, "白色", "zh")


@pytest.mark.parametrize("language", ["de", "es", "zh"])
def test_real_references_match_themselves_and_hardly_any_other(real_data, language):
    references = [question.target_answers[0] for question in load_mlqa(language, "test")[0]]
    assert all(gives_answer(reference, reference, language) for reference in references)
    others = itertools.pairwise(references)
    assert sum(gives_answer(answer, reference, language) for answer, reference in others) <= 1


def test_answer_line():
    assert answer_line("\n\n Köln \nFrage: Wo?") == "Köln"
    assert answer_line("**Die Antwort lautet:**\n\nKöln\n\nMehr") == "**Die Antwort lautet:** Köln"
    assert answer_line(" \n") == ""


def test_rate_leaves_out_what_does_not_count():
    assert rate([counted_if(True, True), counted_if(True, False), counted_if(False, True)]) == 0.5
    assert math.isnan(rate([counted_if(False, True)]))


@pytest.mark.parametrize(
    "reply, verdict",
    [
        ("CORRECT", True),
        ("**Incorrect.**", False),
        ("Correct. It names the same city.", True),
        ("INCORRECT - the correct answer is Cologne", False),
        ("The years differ.\nVerdict: incorrect", False),
        ('{"verdict": "correct"}', True),
        ("Not correct", None),
        ("Correct answer: Cologne", None),
        ("Correct:\nCologne", None),
        ("Correct?", None),
        ("CORRECT or INCORRECT", None),
        ("CORRECT\nINCORRECT", None),
        ("", None),
    ],
)
def test_read_verdict(reply, verdict):
    assert read_verdict(reply) is verdict


@pytest.mark.parametrize(
    "reply, place", [("B", 1), ("**A.**", 0), ("None", NO_ANSWER), ("C", None), ("A or B", None), ("", None)]
)
def test_read_letter(reply, place):
    assert read_letter(reply, "AB") == place
