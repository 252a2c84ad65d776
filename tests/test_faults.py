"""Each command under each fault: a clear message, nothing spoilt, and a rerun that finishes."""

import functools
import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from safetensors.numpy import load_file

from tests import studies
from tests.models import tiny_model, tiny_tokenizer
from tests.reference import vector_steering
from tests.saes import tiny_sae_folder
from tests.servers import CHECK, failure
from tests.tuning import write_tasks

if sys.platform == "win32":
    pytest.skip("needs POSIX signals and limits", allow_module_level=True)
from tests.faults import Command, run

MIDWAY = {
    "sweep": "candidates on examples 5",
    "find": "Reading activations",
    "train-sae": "blocks.2",
    "run": "steer_generate_de",
    "tune": "trials",
}


@pytest.fixture(scope="module", autouse=True)
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for seed in range(3):
        vector_steering(1, seed, size=seed + 1).save(folder / "candidates" / f"{seed}.safetensors")
    tiny_sae_folder(folder / "saes", layers=[1])
    write_tasks(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEER_EVAL_DATA", str(studies.write_data(folder / "data")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield folder


@pytest.fixture(scope="module")
def command(inputs, tiny_folder):
    config = studies.write_config(inputs, tiny_folder("llama"))
    corpus = "--corpus sample --languages en,de --sentences 10 --layers 1,2 --batch-tokens 256"
    flags = {
        "sweep": f"--candidates {inputs}/candidates --task letters_mc --include-path {inputs} "
        "--limit 8 --test-limit 4",
        "find": f"{corpus} --methods mean_diff",
        "train-sae": f"{corpus} --width 16 --k 4 --steps 3",
        "tune": f"--sae {inputs}/saes --feature 1/3,1/4 --unit raw "
        f"--task letters_mc --include-path {inputs} "
        "--optimiser tpe --trials 4 --at-once 2 --no-side-effects --corpus sample",
    }
    short = "language.translate=null language.mlqa=null language.controls=[] side_effects.tasks=[]"

    def command(name, output, *more, model=None):
        model = model or tiny_folder("llama")
        if name == "run":
            given = [config, *(f"--set={each}" for each in [*short.split(), f"model={model}"])]
        else:
            given = ["--model", model, "--device", "cpu", *flags[name].split()]
        return [name, *given, "--output", output, *more]

    return command


def outcome(folder):
    """The weights and scores that a command wrote. A likelihood's last digits depend on its batch."""
    found = {
        path.name: {k: v.tolist() for k, v in load_file(path).items()}
        for path in sorted(folder.glob("*.safetensors"))
    }
    found |= {p.parent.name: load_file(p)["W_dec"].tolist() for p in folder.glob("layer_*/*.safetensors")}
    for path in [*folder.glob("*/sweep.json"), *folder.glob("leaderboard.json")]:
        record = json.loads(path.read_text(), parse_float=lambda text: float(f"{float(text):.3g}"))
        found[path.name] = [
            (row["name"], row["metrics"]) for row in record.get("rows") or record["candidates"]
        ]
    return found


def answers(folder):
    if not (folder / "model.answers.sqlite").exists():
        return set()
    with closing(sqlite3.connect(folder / "model.answers.sqlite")) as database:
        return set(database.execute("SELECT * FROM answers"))


@pytest.fixture(scope="module")
def expected(command, tmp_path_factory):
    @functools.cache
    def expected(name):
        folder = tmp_path_factory.mktemp(name)
        ended = run(command(name, folder))
        assert ended.code == 0, ended.output
        assert outcome(folder)
        return outcome(folder)

    return expected


@pytest.mark.parametrize(
    ("name", "fault"),
    [(name, fault) for name in MIDWAY for fault in ("ctrl-c", "full disk")]
    + [(name, "kill") for name in ("sweep", "find", "train-sae")],
)
def test_a_rerun_finishes_what_a_fault_cut_short(command, expected, tmp_path, name, fault):
    ended = run(command(name, tmp_path), fault, MIDWAY[name])
    assert "Traceback" not in ended.output
    assert ended.code == {"ctrl-c": 130, "full disk": 1, "kill": -signal.SIGKILL}[fault], ended.output
    if fault == "ctrl-c":
        assert "Run the same command again" in ended.last_line
    elif fault == "full disk":
        assert ended.last_line.startswith("error: ")
        assert "disk" in ended.last_line.replace(str(tmp_path), "") or "too large" in ended.last_line
        assert "/" in ended.last_line
    assert not outcome(tmp_path)
    kept = answers(tmp_path)
    assert bool(kept) == (name not in ("find", "train-sae"))

    again = run(command(name, tmp_path))
    assert again.code == 0, again.output
    assert outcome(tmp_path) == expected(name)
    assert kept <= answers(tmp_path)
    assert not list(tmp_path.glob(".unfinished*"))


@pytest.mark.parametrize("name", MIDWAY)
def test_two_runs_on_one_folder(command, expected, tmp_path, name):
    first = Command(command(name, tmp_path), "pause", MIDWAY[name])
    assert first.paused.wait(300)
    second = run(command(name, tmp_path))
    if name == "sweep":
        assert second.code == 0
    else:
        assert second.last_line.startswith("error: another run is using")
    assert first.wait().code == 0
    assert outcome(tmp_path) == expected(name)


TORN = """
import os, sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.execute("PRAGMA cache_size = 1")
database.execute("UPDATE answers SET answer = '[0.0, true]' || printf('%9000s', '')")
os._exit(0)
"""


def test_a_write_to_the_answers_that_was_torn_off_does_not_count(command, expected, tmp_path):
    run(command("sweep", tmp_path), "kill", MIDWAY["sweep"])
    store = tmp_path / "model.answers.sqlite"
    before = store.read_bytes()
    subprocess.run([sys.executable, "-c", TORN, store], check=True)
    assert store.read_bytes() != before
    assert run(command("sweep", tmp_path)).code == 0
    assert outcome(tmp_path) == expected("sweep")

    store.write_bytes(store.read_bytes()[:5000])
    assert "move it away" in run(command("sweep", tmp_path)).last_line


@pytest.mark.parametrize("verdicts", [0, 2, 13])
def test_a_sweep_whose_judge_goes_away_reports_nothing_until_it_is_back(command, server, tmp_path, verdicts):
    def script(request):
        return "CORRECT" if request.text == CHECK or len(server.asked) <= verdicts else failure(404)

    flags = "--task", "steer_mlqa_de", "--gen-kwargs", "max_gen_toks=6", "--limit", "4"
    sweep = command("sweep", tmp_path, *flags, "--metadata", f"judge=j,judge_url={server.url}")
    server.script = script
    ended = run(sweep)
    assert ended.code == 1
    assert "the judge left" in ended.last_line
    assert not outcome(tmp_path)

    kept, server.script, server.requests = answers(tmp_path), lambda request: "CORRECT", []
    assert run(sweep).code == 0
    assert kept and kept <= answers(tmp_path)
    assert all(metrics["judge_missing_rate,none"] == 0 for _, metrics in outcome(tmp_path)["sweep.json"])


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """A model that is finite in float32 and overflows in float16."""
    folder, model = tmp_path_factory.mktemp("overflowing"), tiny_model("llama")
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight.data *= 1e3
    mlp.down_proj.weight.data *= 1e3
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", MIDWAY)
def test_a_model_that_overflows_gives_no_result_until_it_runs_in_float32(
    command, overflowing, tmp_path, name
):
    def in_precision(dtype):
        return run(command(name, tmp_path, f"--{'set=' * (name == 'run')}dtype={dtype}", model=overflowing))

    ended = in_precision("float16")
    assert ended.code == 1, ended.output
    assert ended.last_line.startswith("error: ") and "bfloat16 or float32" in ended.last_line
    assert not outcome(tmp_path)
    assert in_precision("float32").code == 0
    assert outcome(tmp_path)
