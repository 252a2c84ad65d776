import json
import shutil

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks.xwinograd import utils as stock_xwinograd

from steer_eval.errors import SteerEvalError
from tests.question_data import Replying, manager, write_question_layout
from tests.servers import failure

TASK = "steer_amazon_en"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch, isolated_chat):
    monkeypatch.setenv("STEER_EVAL_DATA", str(write_question_layout(tmp_path / "data")))


def run(lm, task=TASK, settings=None, **options):
    return lm_eval.evaluate(lm, manager(**settings or {}).load(task), **options)


def prompt(results, task=TASK):
    return results["samples"][task][0]["arguments"][0][0]


def test_every_task_scores_a_perfect_model_and_twins_have_the_same_documents():
    index = manager()
    names = [n for n in index.all_subtasks if n.split("_")[1] in ("xwinograd", "xnli", "amazon")]
    twins = [name for name in names if name.endswith("_mc")]
    assert len(names) == 2 * len(twins) == 24
    scored = lm_eval.evaluate(Replying(lambda doc: doc["label"]), index.load(twins), limit=4)
    written = lm_eval.evaluate(
        Replying(lambda doc: f"Let me see.\nThe answer is {doc['choices'][doc['label']]}."),
        index.load([twin.removesuffix("_mc") for twin in twins]),
        limit=4,
        apply_chat_template=True,
    )
    for twin in twins:
        seen = []
        for results, name in ((scored, twin), (written, twin.removesuffix("_mc"))):
            metadata = results["configs"][name]["metadata"]
            assert results["results"][name][metadata["primary_metric"]] == 1
            assert metadata.get("chat_protocol", False) == (results is written)
            seen.append([metadata["data_source"], [sample["doc"] for sample in results["samples"][name]]])
        assert seen[0] == seen[1]


def test_loading_looks_up_no_metric_that_lm_eval_lacks(monkeypatch):
    looked_up = []
    monkeypatch.setattr("lm_eval.api.task.get_metric", lambda name, *_: looked_up.append(name))
    manager().load([TASK, f"{TASK}_mc", "steer_xnli_en_mc", "steer_xwinograd_en_mc", "steer_mlqa_de"])
    assert set(looked_up) == {"acc"}


def test_the_papers_protocol():
    results = run(Replying(lambda doc: "B"), limit=1, apply_chat_template=True)
    context, sampling = results["samples"][TASK][0]["arguments"][0]
    system, user = json.loads(context)
    assert system["role"] == "system" and system["content"].endswith("then provide the answer at the end.")
    assert user["content"].endswith("\nA. negative\nB. positive")
    wanted = {
        "max_gen_toks": 500,
        "temperature": 0.6,
        "top_p": 0.9,
        "top_k": 0,
        "do_sample": True,
        "until": [],
    }
    assert wanted.items() <= sampling.items()


def test_shares_and_logs_show_what_was_chosen():
    replies = iter(["B", "B", "A", "I cannot tell."])
    results = run(Replying(lambda doc: next(replies)), limit=4, apply_chat_template=True)
    found, samples = results["results"][TASK], results["samples"][TASK]
    names = ("share_positive", "share_negative", "no_answer_rate")
    assert [found[f"{name},none"] for name in names] == [0.5, 0.25, 0.25]
    logged = [json.loads(str(sample["filtered_resps"][0]))["answer"] for sample in samples]
    assert logged == ["positive", "positive", "negative", None]
    assert samples[3]["acc"] == 0
    assert results["configs"][TASK]["metadata"]["extractor"] == "local rules"

    always = run(Replying(lambda doc: 2), "steer_xnli_de_mc")["results"]["steer_xnli_de_mc"]
    assert (always["share_contradiction,none"], always["acc,none"]) == (1, pytest.approx(1 / 3))


def test_xwinograd_likelihoods_are_asked_as_in_lm_evals_own_task():
    task = "steer_xwinograd_en_mc"
    (sample,) = run(Replying(lambda doc: 0), task, limit=1)["samples"][task]
    row = dict(zip(("option1", "option2"), sample["doc"]["choices"], strict=True), **sample["doc"])
    ending = " " + stock_xwinograd.doc_to_target(row)
    assert sample["arguments"] == [(context, ending) for context in stock_xwinograd.doc_to_choice(row)]


def test_a_formatters_none_is_no_answer_and_its_failure_is_left_out(server):
    def formatter(request):
        if "reply 0" in request.text:
            return failure(500)
        return "None" if "reply 1" in request.text else "B" if "is good" in request.text else "A"

    server.script, numbers = formatter, iter(range(5))
    lm = Replying(lambda doc: f"reply {next(numbers)} {doc['review'].lower()}")
    results = run(
        lm, settings={"formatter": "f", "formatter_url": server.url}, limit=5, apply_chat_template=True
    )
    found = results["results"][TASK]
    names = ("acc", "no_answer_rate", "formatter_missing_rate")
    assert [found[f"{name},none"] for name in names] == [3 / 4, 1 / 4, 1 / 5]
    assert found["acc_stderr,none"] > 0
    assert results["configs"][TASK]["metadata"]["extractor"] == f"f at {server.url}"


def run_hf(folder, settings=None, **options):
    return lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(folder)},
        tasks=[TASK],
        task_manager=manager(pretrained=str(folder), **settings or {}),
        device="cpu",
        limit=1,
        gen_kwargs={"max_gen_toks": 2},
        **options,
    )


def test_a_chat_model_needs_its_template_or_an_explicit_no(tiny_folder):
    folder = tiny_folder("llama")
    with pytest.raises(SteerEvalError, match="--apply_chat_template"):
        run_hf(folder)
    with pytest.raises(SteerEvalError, match="--apply_chat_template"):
        run(Replying(lambda doc: "a model object, whose tokenizer the task cannot see"))
    assert prompt(run_hf(folder, apply_chat_template=True)).startswith("<s>[system]You are")
    results = run_hf(folder, {"chat_protocol": False})
    assert results["configs"][TASK]["metadata"]["prompt_format"] == "plain text"


def test_a_base_model_gets_a_plain_prompt(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder("llama"), tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    text = prompt(run_hf(folder))
    assert "at the end.\n\nReview: " in text and text.endswith("B. positive\nAnswer:")


def test_a_template_without_a_system_role_keeps_the_instructions(tiny_folder):
    lm = HFLM(tiny_folder("llama"), device="cpu")
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    lm.tokenizer.chat_template = refusal + lm.tokenizer.chat_template
    lm.generate_until = lambda requests: ["B"] * len(requests)
    text = prompt(run(lm, limit=1, apply_chat_template=True))
    assert text.startswith("<s>[user]You are") and "at the end.\n\nReview: " in text
