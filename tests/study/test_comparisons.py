from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from steer_eval import Steering
from steer_eval.errors import SteerEvalError
from steer_eval.scoring.statistics import Scores
from steer_eval.study.comparisons import with_comparisons
from steer_eval.study.language import choose
from steer_eval.study.language_plan import questions
from steer_eval.study.options import StudyOptions
from steer_eval.study.record import Row
from steer_eval.study.rows import Measured


def measured(method, values, examples=None, **fields):
    shared = {"model": "m", "task": "t", "experiment": "t", "split": "test", "name": method, "conditions": ""}
    fields = {"id": method, **shared, "metrics": {}, "primary_metric": "acc,none", **fields}
    row = Row(**fields, method=method, n=len(values))
    return Measured(row, tuple(examples or map(str, range(len(values)))), Scores(tuple(values)))


def test_who_is_compared_with_whom():
    values = [0, 1]
    rows = with_comparisons(
        [
            *(measured(method, values) for method in ("none", "prompt", "sae", "neurons")),
            measured("random", values, control=True, checks="sae"),
            measured("sae", values, id="in sample", in_sample=True),
            measured("sae", values, id="selection", split="validation"),
            measured("sae", values, id="elsewhere", experiment="u"),
        ]
    )
    assert {row.id: [c.against for c in row.comparisons] for row in rows if row.comparisons} == {
        "prompt": ["none"],
        "sae": ["none", "prompt", "random"],
        "neurons": ["none", "prompt"],
        "random": ["none"],
    }


def test_rows_are_joined_by_example_and_corrected_over_the_study():
    plain, steered = [0] * 7 + [1] * 3, [1] * 10
    order = list(map(str, reversed(range(10))))
    rows = with_comparisons(
        [
            measured("none", plain),
            measured("sae", steered),
            measured("neurons", plain[::-1], order),
            *(measured(method, plain, id=f"u/{method}", experiment="u") for method in ("none", "a", "b")),
        ]
    )
    (gain,), (same,) = rows[1].comparisons, rows[2].comparisons
    assert (same.value, same.p, same.high) == pytest.approx((0, 1, -same.low))
    assert same.high < 0.2
    # Seven wins and no loss: 2 / 2**7, which passes alone but not as one of four.
    assert (gain.value, gain.p, gain.p_adjusted) == pytest.approx((0.7, 1 / 64, 4 / 64))
    assert not gain.significant


def test_rows_without_common_examples_are_not_compared():
    with pytest.raises(SteerEvalError, match="share no examples"):
        with_comparisons([measured("none", [0], ["a"]), measured("sae", [1], ["b"])])


class Coins:
    """A prepared task on which every steering's every answer is right with the same chance."""

    def __init__(self, random, size, chances):
        self.random, self.size, self.chances, self.tasks = random, size, chances, {"t": None}

    def __len__(self):
        return self.size

    def draw(self, steering, count):
        return (self.random.random(count) < self.chances.get(steering, 0.3)).astype(float).tolist()

    def outcomes(self, steerings, examples, *_, **__):
        about = {"results": {"t": {"acc,none": 0}}, "configs": {"t": {}}, "higher_is_better": {"t": {}}}
        return [{**about, "values": self.draw(steering, len(examples))} for steering in steerings]

    def scores(self, result, task, key):
        return Scores(tuple(result["values"]))


def simulated_studies(count, effect):
    """For each study, whether it reports a gain on test, and whether its selection score would claim one."""
    section = {"targets": "de", "find": {"v": {"methods": "mean_diff"}}, "generate": {}, "controls": []}
    config = StudyOptions.parse({"name": "null", "model": "m", "language": section}, "test")
    (question,) = questions(config)
    pool = [Steering.from_vector(0, torch.full((2,), 1.0 + place)) for place in range(100)]
    for seed in range(count):
        task = Coins(np.random.default_rng(seed), 50, {pool[40]: 0.3 + effect})
        run = SimpleNamespace(config=config, prepared=lambda _, task=task: task, on_progress=lambda *_: None)
        (contest,) = choose(run, question, {"mean_diff": pool})
        best = contest.standings[0]
        plain = measured("none", task.draw(None, 100))
        _, row = with_comparisons([plain, measured("mean_diff", task.draw(best.steering, 100))])
        naive = stats.binomtest(int(sum(best.objective.values)), 50, 0.3).pvalue < 0.05
        yield any(each.significant and each.value > 0 for each in row.comparisons), naive


def test_a_hundred_candidates_without_effect_seldom_give_a_significant_gain():
    held_out, in_sample = np.mean(list(simulated_studies(200, effect=0)), axis=0)
    assert held_out <= 0.05
    assert in_sample > 0.5


def test_one_real_effect_among_them_is_found():
    assert sum(found for found, _ in simulated_studies(20, effect=0.5)) >= 17
