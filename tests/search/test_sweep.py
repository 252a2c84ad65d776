import json

import datasets
import pytest
import sacrebleu
import torch
from typer.testing import CliRunner

from steer_eval import SteeredHF, SteerEvalError, Steering, evaluate, prepare
from steer_eval.cli.main import app
from steer_eval.harness.options import TaskOptions
from steer_eval.harness.splits import prepare_split
from steer_eval.search.candidates import gather_candidates
from steer_eval.search.objective import objective_scores
from steer_eval.search.options import CandidateOptions, SweepOptions
from steer_eval.search.selection import rank_candidates
from steer_eval.search.sweep import sweep
from tests.reference import vector_steering
from tests.saes import tiny_sae_folder

SAMPLE = TaskOptions(metadata="corpus=sample")
PERPLEXITY = SweepOptions(task="steer_perplexity", limit=16, test_limit=8)
CANDIDATES = [vector_steering(1 + n % 2, n, size=0.5 + n) for n in range(8)]


@pytest.fixture
def lm(tiny_folder):
    return SteeredHF(tiny_folder("llama"))


def test_the_winner_is_chosen_on_one_split_and_reported_on_another(lm, tmp_path):
    def bits(steerings, split, limit):
        results = evaluate(
            lm, steerings, ["steer_perplexity"], limit=limit, metadata={"corpus": "sample", "split": split}
        )
        return [result["results"]["steer_perplexity"]["bits_per_byte,none"] for result in results]

    expected = bits(CANDIDATES, "validation", 16)
    best = CANDIDATES[expected.index(min(expected))]
    raced = sweep(lm, CANDIDATES, PERPLEXITY, tmp_path, SAMPLE)
    whole = sweep(lm, CANDIDATES, PERPLEXITY.model_copy(update={"exhaustive": True}), tmp_path, SAMPLE)

    assert [-standing.score for standing in whole.standings] == pytest.approx(sorted(expected))
    assert raced.standings[0].steering == best
    assert sum(standing.examples for standing in raced.standings) < 8 * 16
    steered, unsteered = bits([best, None], "test", 8)
    assert raced.held_out["bits_per_byte,none"].gain.value == pytest.approx(steered - unsteered, abs=1e-5)
    assert Steering.load(raced.folder / "winner.safetensors").fingerprint == best.fingerprint
    assert raced.folder != whole.folder
    assert raced.objective == "bits_per_byte,none"


def test_an_interrupted_sweep_continues_and_computes_nothing_twice(lm, tmp_path, monkeypatch):
    expected = sweep(lm, CANDIDATES, PERPLEXITY, tmp_path / "whole", SAMPLE)
    computed, compute = [], lm.compute

    def counting(steerings, requests, on_answers):
        def receive(batch):
            on_answers(batch)
            computed.extend((steerings[s], requests[r]) for s, r, _ in batch)
            if len(computed) == len(batch):
                raise KeyboardInterrupt

        compute(steerings, requests, receive)

    monkeypatch.setattr(lm, "compute", counting)
    with pytest.raises(KeyboardInterrupt):
        sweep(lm, CANDIDATES, PERPLEXITY, tmp_path, SAMPLE)
    found = sweep(lm, CANDIDATES, PERPLEXITY, tmp_path, SAMPLE)
    assert len(computed) == len(set(computed))
    assert [s.score for s in found.standings] == pytest.approx([s.score for s in expected.standings])


def test_a_candidate_that_overflows_is_recorded_as_failed(tiny_folder, tmp_path):
    lm = SteeredHF(tiny_folder("llama"), dtype="float16")
    found = sweep(lm, [vector_steering(1, size=1e6), CANDIDATES[0]], PERPLEXITY, tmp_path, SAMPLE)
    first, failed = json.loads((found.folder / "sweep.json").read_text())["candidates"]
    assert first["n"] == 16
    assert (failed["objective"], failed["metrics"]) == (None, {})
    assert "overflowed" in failed["failure"]


def test_the_default_objective_gives_nothing_for_loops_or_one_word(lm, monkeypatch):
    prepared = prepare_split(lm, "steer_translate_de", "validation", 4, SAMPLE)
    references = [example.doc["reference"] for example in prepared.examples["steer_translate_de"]]
    outputs = [references[0], "und die Katze " * 12, "Entschuldigung", "This is still written in English."]

    def scripted(steerings, requests, on_answers):
        on_answers([(0, place, tuple(lm.tok_encode(text))) for place, text in enumerate(outputs)])

    monkeypatch.setattr(lm, "compute", scripted)
    (result,) = prepared.evaluate([None])
    assert objective_scores(prepared, result).values == (2, 0, 0, 0)
    paper = objective_scores(prepared, result, "paper").value
    assert paper == pytest.approx(75 + sacrebleu.corpus_bleu(outputs, [references]).score)
    with pytest.raises(SteerEvalError, match="ambiguous"):
        objective_scores(prepared, result, "bleu")


def test_a_race_never_mixes_the_metrics_of_a_task_that_has_one_for_each_kind_of_example(lm, user_tasks):
    task = {
        "task": "kinds",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_dict({"kind": list("ab" * 8)})},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "kind",
        "process_results": lambda doc, _: {doc["kind"]: ord(doc["kind"])},
        "metric_list": [{"metric": kind, "aggregation": "mean", "higher_is_better": True} for kind in "ab"],
    }
    prepared = prepare(lm, [task], task_manager=user_tasks)
    with pytest.raises(SteerEvalError, match="only some examples; name a metric"):
        rank_candidates(prepared, CANDIDATES[:2])
    assert rank_candidates(prepared, CANDIDATES[:2], "a")[0].score == ord("a")


def test_candidates_multiply_by_strengths_and_layers(tmp_path):
    for language, layer in (("de", 1), ("de", 2), ("fr", 1)):
        steering = vector_steering(layer, seed=layer + len(language * layer)).with_provenance(
            language=language
        )
        steering.save(tmp_path / f"{language}{layer}.safetensors")
    options = CandidateOptions(candidates=[tmp_path], layers=[1], move_to=[0, 3], strengths=[1, 2, 2])
    found, vector = (
        gather_candidates(options, "de"),
        Steering.load(tmp_path / "de1.safetensors").edits[0].vector,
    )
    assert [steering.edits[0].site for steering in found] == [
        f"blocks.{n}.hook_resid_post" for n in (0, 0, 3, 3)
    ]
    assert torch.equal(found[3].edits[0].vector, 2 * vector)
    with pytest.raises(SteerEvalError, match="no candidate edits layer 3"):
        gather_candidates(CandidateOptions(candidates=[tmp_path], layers=[3]))


def test_the_commands_sweep_and_generate(tiny_folder, tmp_path):
    model = ["--model", tiny_folder("llama"), "--sae", tiny_sae_folder(tmp_path / "saes")]
    task = [
        "--task",
        "steer_generate_de",
        "--limit",
        "4",
        "--test-limit",
        "4",
        "--gen-kwargs",
        "max_gen_toks=4",
    ]
    features = ["--feature", "1/2,2/3", "--strengths", "1,5", "--output", str(tmp_path)]
    swept = CliRunner().invoke(app, ["sweep", *model, *task, *features], catch_exceptions=False)
    assert "4 candidates, 0 failed" in swept.output
    shown = CliRunner().invoke(
        app, ["generate", *model, "--feature", "1/2@9", "[red]Hi"], catch_exceptions=False
    )
    assert "steered: 1/2@9" in shown.output
