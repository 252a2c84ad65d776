import json
import shlex

from typer.testing import CliRunner

from steer_eval.cli.main import app
from tests.saes import tiny_sae_folder


def run(command):
    return CliRunner().invoke(app, ["features", *shlex.split(command)])


def test_write_then_search(tiny_folder, tmp_path, monkeypatch, isolated_chat):
    monkeypatch.chdir(tmp_path)
    tiny_sae_folder("saes", d_sae=16)
    tiny_sae_folder("others", d_sae=16, seed=9)
    write = f"--sae saes --model {tiny_folder('llama')} --device cpu --corpus sample --sentences 2"
    assert "--model to write them" in str(run("dogs --sae saes").exception)

    assert "Wrote the labels to labels.json" in run(write).stdout
    saved = json.loads((tmp_path / "labels.json").read_text())
    assert [(part["sae"]["layer"], part["kind"]) for part in saved["saes"]] == [
        (1, "token-derived"),
        (2, "token-derived"),
    ]
    label = saved["saes"][1]["labels"][0]
    found = run(f"--sae saes --layers 2 --labels labels.json --top 1 -- {shlex.quote(label['text'])}")
    assert f"2/{label['index']} " in found.stdout and "1.00" in found.stdout

    assert "already exists" in str(run(write).exception)
    assert "another SAE" in str(run("dogs --sae others --labels labels.json").exception)
    assert "give a concept" in str(run("--sae saes --labels labels.json").exception)


def test_labels_are_shown_as_text(tmp_path, monkeypatch, isolated_chat):
    monkeypatch.chdir(tmp_path)
    tiny_sae_folder("saes", layers=[1])
    (tmp_path / "mine.csv").write_text("index,label\n3,[/bold] puppies \x1b[2J\n4,tax law\n")
    shown = run("'[red]dogs' --sae saes --labels mine.csv --top 1").stdout
    assert all(text in shown for text in ("1/3", "[/bold] puppies", "[red]dogs"))
    assert "\x1b[2J" not in shown and "tax law" not in shown
