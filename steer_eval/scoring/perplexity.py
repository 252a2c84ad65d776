"""Perplexity from each text's log-likelihood and length, by the formulas of lm-eval's own metrics."""

import math

from steer_eval.scoring.corpus import CorpusMetric, Statistics


@CorpusMetric
def bits_per_byte(totals: Statistics) -> float:
    log_likelihood, length = totals
    return -log_likelihood / length / math.log(2)


@CorpusMetric
def word_perplexity(totals: Statistics) -> float:
    log_likelihood, words = totals
    try:
        return math.exp(-log_likelihood / words)
    except OverflowError:  # A strong steering can wreck the model this badly.
        return math.inf
