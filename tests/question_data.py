"""Small invented stand-ins for the question data sets, in the layout of STEER_EVAL_DATA."""

import hashlib
import json

from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from steer_eval.harness.registration import TASKS_FOLDER

PASSAGES = 16
ANSWERS = {"en": "{} steps", "de": "{} Stufen", "es": "{} escalones", "zh": "{}级台阶"}


def word(*seed):
    return hashlib.sha256(repr(seed).encode()).hexdigest()[:10]


def mlqa_rows(language):
    """In the hub's layout. The other languages have fewer questions than English, in another order."""
    rows = [
        {
            "id": f"q{tower}-{side}",
            "context": f"Tower {tower} has {100 + tower} steps inside and {200 + tower} outside. {language}",
            "question": f"How many steps are {side} tower {tower}?",
            "answers": {"text": [ANSWERS[language].format(base + tower)]},
        }
        for tower in range(PASSAGES)
        for side, base in (("inside", 100), ("outside", 200))
    ]
    return rows if language == "en" else rows[:1:-1]


def write_question_layout(folder):
    def write(name, *lines):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))

    for language in ANSWERS:
        paragraphs = [
            {"context": row["context"], "qas": [{**row, "answers": [{"text": row["answers"]["text"][0]}]}]}
            for row in mlqa_rows(language)
        ]
        write(f"mlqa/dev-context-{language}-question-{language}.json", {"data": [{"paragraphs": paragraphs}]})
    twins = [
        {
            "sentence": f"{word(n, 1)} met {word(n, 2)} as _ was {state}.",
            "option1": word(n, 1),
            "option2": word(n, 2),
            "answer": answer,
        }
        for state, answer in (("in", "1"), ("out", "2"))
        for n in range(20)
    ]
    for code in ("en", "fr", "jp", "pt", "ru", "zh"):
        write(f"xwinograd/{code}.jsonl", *twins)
    for language in ("de", "en", "es", "fr", "zh"):
        for part in ("validation", "test"):
            rows = [
                {"premise": word(language, part, n // 3), "hypothesis": word(n), "label": n % 3}
                for n in range(30)
            ]
            write(f"xnli/{language}.{part}.jsonl", *rows)
    reviews = [{"text": f"Case {word(n)} is {('bad', 'good')[n % 2]}.", "label": n % 2} for n in range(30)]
    copies = [{**review, "text": review["text"].upper() + "!"} for review in reviews[:10]]
    write("amazon/uci_amazon_sentences.en.jsonl", *reviews, *copies)
    return folder


class Replying(LM):
    """Answers each request with `reply(doc)`, and has a chat template."""

    tokenizer_name = "replying"

    def __init__(self, reply):
        super().__init__()
        self.reply = reply

    def generate_until(self, requests):
        return [self.reply(request.doc) for request in requests]

    def loglikelihood(self, requests):
        return [(-float(request.idx != self.reply(request.doc)), False) for request in requests]

    loglikelihood_rolling = loglikelihood

    def apply_chat_template(self, messages, add_generation_prompt=True):
        return json.dumps(messages)


def manager(**settings):
    return TaskManager(include_path=TASKS_FOLDER, include_defaults=False, metadata=settings)
