"""The stock commands, each in a fresh interpreter that imports nothing of ours by itself."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from steer_eval.harness import startup
from steer_eval.harness.registration import TASKS_FOLDER
from tests.parallel_text import write_flores_layout

SCRIPTS = Path(sys.executable).parent
OWN_TASK = """
task: reply_in_german
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
doc_to_text: question
doc_to_target: "de"
generation_kwargs: {until: [], max_gen_toks: 4}
filter_list:
  - name: language
    filter: [{function: language_id}, {function: take_first}]
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
"""
SIMPLE_EVALUATE = """
import lm_eval
from lm_eval.api.model import LM

class German(LM):
    def generate_until(self, requests):
        return ["Heute ist das Wetter schön.", "It is raining again today."] * (len(requests) // 2)
    loglikelihood = loglikelihood_rolling = None

results = lm_eval.simple_evaluate(German(), tasks=["steer_generate_de", "own/task.yaml"], limit=2)["results"]
print(results["steer_generate_de"]["lang_acc,none"], results["reply_in_german"]["exact_match,language"])
"""


def run(*command, cwd, **variables):
    environment = {**os.environ, "HF_DATASETS_CACHE": str(cwd / "cache"), **variables}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def write_own_task(folder):
    (folder / "own").mkdir()
    (folder / "own" / "task.yaml").write_text(OWN_TASK)
    (folder / "questions.jsonl").write_text('{"question": "How are you?"}\n' * 2)


def test_the_stock_command_runs_our_tasks_beside_the_users(tmp_path, tiny_folder):
    write_own_task(tmp_path)
    done = run(
        *(
            sys.executable,
            "-m",
            "lm_eval",
            "--model",
            "hf",
            "--model_args",
            f"pretrained={tiny_folder('gpt2')}",
        ),
        *("--tasks", "steer_flores_zh,reply_in_german", "--include_path", "own", "--device", "cpu"),
        *("--metadata", '{"split": "validation"}', "--limit", "3", "--gen_kwargs", "max_gen_toks=8"),
        *("--log_samples", "--output_path", "out"),
        cwd=tmp_path,
        STEER_EVAL_DATA=str(write_flores_layout(tmp_path)),
    )
    results = json.loads(next(tmp_path.glob("out/*/results_*.json")).read_text("utf-8"))
    assert results["configs"]["steer_flores_zh"]["metadata"]["split"] == "validation"
    assert isinstance(results["results"]["steer_flores_zh"]["chrf_stderr,full"], float)
    assert "exact_match,language" in results["results"]["reply_in_german"]
    assert "bleu" in done.stdout
    assert "N/A" not in done.stdout
    with next(tmp_path.glob("out/*/samples_steer_flores_zh_*")).open(encoding="utf-8") as file:
        assert {"language", "loop"} <= json.loads(json.loads(next(file))["filtered_resps"][0]).keys()


def test_ls_lists_our_tasks_beside_the_built_in_ones(tmp_path):
    words = run(SCRIPTS / "lm-eval", "ls", "tasks", cwd=tmp_path).stdout.replace("|", " ").split()
    assert {"steer_generate_de", "steer_flores", "steer_perplexity", "hellaswag"} <= set(words)


def test_simple_evaluate_knows_our_tasks_and_the_filter(tmp_path):
    write_own_task(tmp_path)
    assert run(sys.executable, "-c", SIMPLE_EVALUATE, cwd=tmp_path).stdout.split()[-2:] == ["0.5", "0.5"]


def test_the_model_is_registered_lazily_and_nothing_loads_at_start_up(tmp_path):
    code = """
import sys
print("steer_eval" in sys.modules)
import lm_eval.models
from lm_eval.api.registry import model_registry
print("steered_hf" in model_registry, "hf" in model_registry, "torch" in sys.modules)
"""
    assert run(sys.executable, "-c", code, cwd=tmp_path).stdout.split() == ["False", "True", "True", "False"]


def test_a_broken_package_leaves_lm_eval_working(tmp_path):
    (tmp_path / "steer_eval.py").write_text("raise RuntimeError('broken')")
    done = run(sys.executable, "-c", "import lm_eval.models", cwd=tmp_path)
    assert "steer-eval is not registered" in done.stderr


def test_the_wheel_holds_the_hook_and_every_task(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (path,) = WheelBuilder(str(TASKS_FOLDER.parent)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(path) as wheel:
        tasks = {f"steer_eval/tasks/{file.relative_to(TASKS_FOLDER)}" for file in TASKS_FOLDER.rglob("*yaml")}
        assert tasks | {"steer_eval.pth"} <= set(wheel.namelist())
        assert wheel.read("_steer_eval_startup.py") == Path(startup.__file__).read_bytes()
