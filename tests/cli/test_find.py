import json

from typer.testing import CliRunner

from steer_eval.cli.main import app
from steer_eval.steering.steering import Steering


def test_train_then_find_then_paste(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    common = f"--model {tiny_folder('llama')} --device cpu --corpus sample --languages en,de --sentences 10"
    train = f"train-sae {common} --layers 1,2 --width 16 --k 8 --steps 10"
    find = f"find {common} --sae saes --methods sae,mean_diff --targets de --top 1 --combine 4"

    trained, found = (CliRunner().invoke(app, command, catch_exceptions=False) for command in (train, find))

    assert "explained variance" in trained.stdout
    rows = json.loads((tmp_path / "found" / "scores.json").read_text())["steerings"]
    assert {(row["method"], row["layer"]) for row in rows} == {
        (m, n) for m in ("sae", "mean_diff") for n in (1, 2)
    }
    assert {path.name for path in (tmp_path / "found").iterdir()} == {
        "scores.json",
        *(r["file"] for r in rows),
    }
    name, _, argument = next(line for line in found.stdout.splitlines() if "top4" in line).split()
    pasted = Steering.from_features(argument.removeprefix("feature="), "saes")
    assert pasted.fingerprint == Steering.load(f"found/{name}.safetensors").fingerprint

    for command in (train, find):
        assert "already exists" in str(CliRunner().invoke(app, command).exception)
