import pickle
import random

import numpy as np
import pytest
import sacrebleu
import scipy.stats

from steer_eval.data.parallel import load_parallel
from steer_eval.scoring import translation
from steer_eval.scoring.corpus import CorpusMetric


def damaged(language):
    references = list(load_parallel("sample", [language], "train").texts[language])
    rng = random.Random(0)
    hypotheses = [text[rng.randrange(len(text)) :] + rng.choice(references)[:9] for text in references]
    return ["", *hypotheses[1:]], references


@pytest.mark.parametrize("language", ["de", "ja", "zh"])
def test_scores_and_signatures_are_sacrebleus(language):
    hypotheses, references = damaged(language)
    pairs = list(zip(hypotheses, references, strict=True))
    tokenizer = translation.bleu_tokenizer(language)
    bleu, chrf = sacrebleu.BLEU(trg_lang=language), sacrebleu.CHRF()
    assert translation.bleu(
        [translation.bleu_statistics(*pair, tokenizer) for pair in pairs]
    ) == pytest.approx(bleu.corpus_score(hypotheses, [references]).score)
    assert translation.chrf([translation.chrf_statistics(*pair) for pair in pairs]) == pytest.approx(
        chrf.corpus_score(hypotheses, [references]).score
    )
    assert translation.signatures(tokenizer) == {
        "bleu_signature": str(bleu.get_signature()),
        "chrf_signature": str(chrf.get_signature()),
    }


def test_text_after_a_nul_still_counts_in_japanese():
    text = "今日は雨が降っています。"
    assert translation.bleu([translation.bleu_statistics(f"\0{text}", text, "ja-mecab")]) == pytest.approx(
        100
    )


def test_the_standard_error_of_a_mean_is_the_usual_one():
    values = np.random.default_rng(0).normal(size=30)
    mean = CorpusMetric(lambda totals: totals[0] / totals[1])
    assert mean.standard_error([[value, 1] for value in values]) == pytest.approx(scipy.stats.sem(values))


def test_bleus_standard_error_agrees_with_a_bootstrap():
    rows = [translation.bleu_statistics(*pair, "13a") for pair in zip(*damaged("de"), strict=True)]
    rng = random.Random(0)
    bootstrap = np.std([translation.bleu(rng.choices(rows, k=len(rows))) for _ in range(1000)])
    assert translation.bleu.standard_error(rows) == pytest.approx(bootstrap, rel=0.1)


def test_an_aggregation_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(translation.bleu)) is translation.bleu
