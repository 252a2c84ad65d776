import pytest

from steer_eval.data.parallel import SAMPLE_FOLDER
from steer_eval.scoring.language import load_identifier
from steer_eval.userfiles import read_lines


@pytest.mark.parametrize("language", ["en", "de", "es", "fr", "ja", "zh"])
def test_the_sample_has_200_different_sentences_in_its_language(language):
    lines = read_lines(SAMPLE_FOLDER / f"{language}.txt")
    assert len(set(lines)) == len(lines) == 200
    assert sum(load_identifier().detect(line).is_language(language) for line in lines) >= 180
    questions = [line.endswith("?") for line in read_lines(SAMPLE_FOLDER / "en.txt")]
    if language != "ja":
        assert [line.endswith(("?", "？")) for line in lines] == questions
