import csv
import json

import pytest

from steer_eval.data.parallel import load_parallel
from steer_eval.errors import SteerEvalError
from tests.parallel_text import write_flores_layout

SPLITS = ("train", "validation", "test")
ROWS = [(f'"One", he said, {n}', f"Eins\u2028zwei\x85drei {n}", f"Un {n}") for n in range(40)]


def write_folder(folder, names=("en.txt", "de.txt", "fr.txt"), rows=ROWS, end="\n", encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    for name, lines in zip(names, zip(*rows, strict=True), strict=True):
        (folder / name).write_bytes("".join(line + end for line in lines).encode(encoding))
    return str(folder)


def write_table(path, header=("en", "de", "fr"), rows=ROWS, title=""):
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(title)
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows)
        else:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows([header, *rows])
    return str(path)


def test_flores_dev_is_cut_once_and_devtest_is_the_test_split(tmp_path, monkeypatch):
    monkeypatch.setenv("STEER_EVAL_DATA", str(write_flores_layout(tmp_path)))
    german = {split: load_parallel("flores", ["de"], split).texts["de"] for split in (*SPLITS, "dev")}
    dev, devtest = (
        tuple((tmp_path / "flores200" / part / "deu_Latn.txt").read_text("utf-8").splitlines())
        for part in ("dev", "devtest")
    )
    assert german == {"train": dev[:14], "validation": dev[14:], "dev": dev, "test": devtest}


def test_real_flores_sizes(real_data):
    assert [len(load_parallel("flores", ["en", "ko"], split).ids) for split in SPLITS] == [698, 299, 1012]


def test_the_sample_has_fixed_splits_and_says_what_it_is():
    texts = [load_parallel("sample", ["en", "ja"], split) for split in SPLITS]
    assert [len(text.texts["ja"]) for text in texts] == [120, 30, 50]
    assert len({name for text in texts for name in text.ids}) == 200
    assert "model-written" in texts[0].source


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_folder(path, ("eng_Latn.dev", "deu_Latn.dev", "fra_Latn.dev")),
        lambda path: write_folder(path, end=" \r\n", encoding="utf-8-sig"),
        lambda path: write_folder(path, end="\n\n"),
        lambda path: write_table(path / "a.csv", ("EN", " De", "fr"), title="My sentences\n"),
        lambda path: write_table(path / "a.tsv", ("eng_Latn", "deu_Latn", "fra_Latn")),
        lambda path: write_table(path / "a.jsonl"),
    ],
)
def test_every_way_to_save_a_corpus_gives_the_same_splits(tmp_path, write):
    plain, other = write_folder(tmp_path / "plain"), write(tmp_path)
    assert load_parallel(other, ["de"], "all").texts["de"] == tuple(row[1] for row in ROWS)
    for split in SPLITS:
        assert (
            load_parallel(other, ["en", "de"], split).texts == load_parallel(plain, ["en", "de"], split).texts
        )


def test_splits_are_disjoint_even_with_repeated_rows_and_whichever_languages_are_read(tmp_path):
    corpus = write_folder(tmp_path, rows=ROWS * 2)
    french = [set(load_parallel(corpus, ["fr"], split).texts["fr"]) for split in SPLITS]
    assert [len(part) for part in french] == [24, 6, 10]
    assert len(set.union(*french)) == 40
    assert load_parallel(corpus, ["fr"], "test").ids == load_parallel(corpus, ["de", "en"], "test").ids


def test_an_empty_cell_drops_only_its_own_row(tmp_path):
    corpus = write_table(tmp_path / "a.csv", rows=[("a", "A", "à"), ("b", "", "ß"), ("c", "C", "ç")])
    assert load_parallel(corpus, ["en", "de"], "all").texts == {"en": ("a", "c"), "de": ("A", "C")}


@pytest.mark.parametrize(
    ("german", "message"),
    [("A\nB\n", "same number of lines"), ("A\n\nB\n", "line 2 .* is blank"), ("\n \n", "is empty")],
)
def test_files_out_of_step_are_refused(tmp_path, german, message):
    (tmp_path / "en.txt").write_text("a\nb\nc\n")
    (tmp_path / "de.txt").write_text(german)
    with pytest.raises(SteerEvalError, match=message):
        load_parallel(str(tmp_path), ["en", "de"], "all")


@pytest.mark.parametrize(
    ("corpus", "language", "split", "message"),
    [
        ("Flores", "de", "test", "did you mean 'flores'"),
        ("flores", "German", "test", "give its FLORES code"),
        ("flores", "de", "all", "split 'all'"),
        ("sample", "ko", "test", "no text for language 'ko'"),
    ],
)
def test_bad_requests_are_refused(corpus, language, split, message):
    with pytest.raises(SteerEvalError, match=message):
        load_parallel(corpus, [language], split)


def test_an_empty_split_is_refused(tmp_path):
    with pytest.raises(SteerEvalError, match="validation split has no sentence"):
        load_parallel(write_folder(tmp_path, rows=ROWS[:1]), ["en"], "validation")


def test_a_quotation_over_two_rows_of_raw_tsv_does_not_join_them(tmp_path):
    (tmp_path / "raw.tsv").write_text('en\tde\nYes.\tJa.\n"We came.\tWir kamen.\nWe stay."\tWir bleiben.\n')
    with pytest.raises(SteerEvalError, match="line 3: a quotation mark"):
        load_parallel(str(tmp_path / "raw.tsv"), ["en", "de"], "all")


def test_decomposed_accents_and_other_spaces_change_no_reference_or_split(tmp_path):
    clean = [(f"Caf\xe9 {n}", f"Br\xfccke {n}", f"Un {n}") for n in range(40)]
    saved = [(f"Cafe\u0301\xa0 {n}", f"Bru\u0308cke {n}", f"Un {n}") for n in range(40)]
    folders = write_folder(tmp_path / "a", rows=clean), write_folder(tmp_path / "b", rows=saved)
    first, second = (load_parallel(folder, ["de"], "test").texts for folder in folders)
    assert first == second
