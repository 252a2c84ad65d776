"""lm-eval's own ways of scaling, each against stock `hf` loaded the same way with a plain hook."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM

from steer_eval import SteeredHF, SteerEvalError, Steering, evaluate
from steer_eval.discover.find import find
from steer_eval.discover.options import FindOptions
from steer_eval.harness.model import load_model
from steer_eval.options import ModelOptions
from steer_eval.steering.edits import Neurons
from tests import studies
from tests.models import tiny_model, tiny_tokenizer
from tests.reference import vector_steering
from tests.user_tasks import responses, write_tasks

WIDTH = 64
"""bitsandbytes quantises in blocks of this many weights."""
VECTOR = vector_steering(1, width=WIDTH)
STEERING = VECTOR + Steering((Neurons("model.layers.2.self_attn.v_proj", None, (1, 5), torch.ones(2) * 3),))
GREEDY = ["choose", "write", "read"]
ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]


def wide_model():
    return tiny_model("llama", hidden_size=WIDTH, intermediate_size=WIDTH)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    wide_model().save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return str(path)


def hooked(lm):
    """`STEERING`, written out by hand."""
    modules = {name.removeprefix("base_model.model."): module for name, module in lm.model.named_modules()}
    vector = VECTOR.edits[0].vector
    modules["model.layers.1"].register_forward_hook(lambda _, __, x: (x.float() + vector).to(x.dtype))
    modules["model.layers.2.self_attn.v_proj"].register_forward_hook(
        lambda _, __, x: x.index_fill(-1, torch.tensor([1, 5]), 3.0)
    )
    return lm


@pytest.fixture
def compare(user_tasks):
    """Returns our model, once both ways of calling it have agreed with the hook."""

    def compare(folder, tasks=GREEDY, tolerance=1e-3, **arguments):
        common = {"tasks": tasks, "task_manager": user_tasks, "bootstrap_iters": 0, "limit": 3}
        plain = HFLM(str(folder), device="cpu", **arguments)
        unsteered = responses(simple_evaluate(model=plain, **common))
        expected = pytest.approx(responses(simple_evaluate(model=hooked(plain), **common)), abs=tolerance)
        assert unsteered != expected

        lm = SteeredHF(str(folder), device="cpu", steering=STEERING, **arguments)
        assert responses(simple_evaluate(model=lm, **common)) == expected
        together = [responses(each) for each in evaluate(lm, [None, STEERING], **common)]
        assert together == [pytest.approx(unsteered, abs=tolerance), expected]
        return lm

    return compare


def mean_difference(lm):
    options = FindOptions(corpus="sample", languages=["en", "de"], sentences=4, methods="mean_diff", layers=2)
    return find(lm, options)[0].edits[0].vector


@pytest.mark.parametrize("placement", ["budget", "map"])
def test_a_model_offloaded_to_disk(compare, folder, tmp_path, placement):
    places = {f"model.layers.{n}": "disk" if n in (1, 2) else "cpu" for n in range(4)}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    how = {"budget": {"max_cpu_memory": 400_000}, "map": {"device_map": places, "max_cpu_memory": 10**9}}
    lm = compare(folder, parallelize=True, offload_folder=str(tmp_path), **how[placement])
    assert set(lm.model.hf_device_map.values()) == {"cpu", "disk"}
    torch.testing.assert_close(mean_difference(lm), mean_difference(SteeredHF(folder)))


def test_offloaded_embeddings_are_refused(folder, tmp_path):
    with pytest.raises(SteerEvalError, match="raise max_memory_per_gpu or max_cpu_memory"):
        SteeredHF(folder, parallelize=True, offload_folder=str(tmp_path), max_cpu_memory=120_000)


def test_offloaded_weights_that_change_are_another_model(tmp_path):
    identities = set()
    for change in 0, 1:
        model = wide_model()
        model.model.layers[3].mlp.up_proj.weight.data += change
        model.save_pretrained(tmp_path / "model")
        tiny_tokenizer().save_pretrained(tmp_path / "model")
        offloaded = {"parallelize": True, "max_cpu_memory": 400_000, "offload_folder": str(tmp_path / "off")}
        identities |= {
            SteeredHF(str(tmp_path / "model"), device="cpu", **how).identity for how in ({}, offloaded)
        }
    assert len(identities) == 2


def test_a_peft_adapter(compare, folder, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(wide_model(), config).save_pretrained(tmp_path)
    lm, base = compare(folder, peft=str(tmp_path)), SteeredHF(folder)
    assert lm.identity != base.identity

    merged = SteeredHF(folder, peft=str(tmp_path)).model.merge_and_unload()
    options = FindOptions(corpus="sample", languages=["en", "de"], sentences=9, methods="neurons", neurons=9)
    found, expected = (find(each, options)[0] for each in (lm, SteeredHF(merged, tokenizer=base.tokenizer)))
    assert [(e.site, e.indices) for e in found.edits] == [(e.site, e.indices) for e in expected.edits]


def test_float16(compare, folder):
    lm = compare(folder, ["choose", "read"], 0.05, dtype="float16")
    assert lm.model.dtype == torch.float16


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_quantised_by_bitsandbytes(compare, tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    # With outliers on, an 8-bit product depends on which rows share its batch, in stock `hf` too.
    config = BitsAndBytesConfig(
        **{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4", llm_int8_threshold=0.0
    )
    identities = set()
    for scale in 2, 1:
        model = wide_model()
        model.model.layers[3].mlp.up_proj.weight.data *= scale
        model.save_pretrained(tmp_path / "whole")
        AutoModelForCausalLM.from_pretrained(
            tmp_path / "whole", quantization_config=config, device_map="cpu"
        ).save_pretrained(tmp_path / "small")
        tiny_tokenizer().save_pretrained(tmp_path / "small")
        identities.add(SteeredHF(str(tmp_path / "small"), device="cpu").identity)
    assert len(identities) == 2
    lm = compare(tmp_path / "small", ["choose", "read"], {4: 1e-3, 8: 0.5}[bits])
    assert lm.identity in identities
    assert f"Linear{bits}bit" in type(lm.model.model.layers[0].mlp.up_proj).__name__


def test_two_processes_under_accelerate_give_the_one_process_scores(folder, tmp_path, monkeypatch):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a private network namespace")
    monkeypatch.setenv("STEER_EVAL_DATA", str(studies.write_data(tmp_path / "data")))
    (tmp_path / "tasks").mkdir()
    write_tasks(tmp_path / "tasks")
    VECTOR.save(tmp_path / "steering.safetensors")
    command = [*ISOLATED, sys.executable, "-m", "tests.launched", str(tmp_path), folder]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]

    one, two, other = (json.loads((tmp_path / f"{n}.json").read_text()) for n in ("one0", "two0", "two1"))
    assert 0 < other["requests"] == one["requests"] - two["requests"] < one["requests"]
    for alone, spread in zip(one["results"], two["results"], strict=True):
        assert spread["config"]["steered_tokens"] == alone["config"]["steered_tokens"] > 0
        for task, metrics in alone["results"].items():
            assert spread["results"][task] == {
                key: pytest.approx(value, rel=1e-4, nan_ok=True) if isinstance(value, float) else value
                for key, value in metrics.items()
            }
            spread["samples"][task].sort(key=lambda sample: (sample["filter"], sample["doc_id"]))
            alone["samples"][task].sort(key=lambda sample: (sample["filter"], sample["doc_id"]))
        assert responses(spread) == pytest.approx(responses(alone), abs=1e-3)
    (written,) = tmp_path.glob("command/*/results_*.json")
    by_command = json.loads(written.read_text())["results"]
    for task, key in ("choose", "acc,none"), ("sample", "sample_len"), ("steer_flores_de", "chrf,full"):
        assert by_command[task][key] == pytest.approx(one["results"][0]["results"][task][key])
    scores = two["results"][0]["results"]
    assert scores["steer_flores_de"]["chrf,full"] > 0
    assert 0 < scores["steer_mlqa_de"]["judge_acc_any_language,none"] < 1


def test_our_commands_refuse_to_be_launched_several_times(folder, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SteerEvalError, match="--workers"):
        load_model(ModelOptions(model=folder))
