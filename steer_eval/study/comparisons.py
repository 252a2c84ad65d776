"""Paired tests against the baselines, corrected over the whole study."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from steer_eval.errors import SteerEvalError
from steer_eval.scoring.statistics import Difference, Scores, holm, paired
from steer_eval.study.record import Comparison, Row
from steer_eval.study.rows import Measured, bounds, number

LEVEL = 0.05


def with_comparisons(measured: Sequence[Measured]) -> list[Row]:
    """Each held-out test row, compared with its experiment's unsteered, prompted and control rows."""
    for row_id, count in Counter(each.row.id for each in measured).items():
        if count > 1:
            raise SteerEvalError(f"the study would have {count} rows called {row_id}")
    tested = [each for each in measured if _is_tested(each)]
    pairs = [(a, b) for a in tested for b in tested if _is_baseline(b.row, of=a.row)]
    return compared(measured, pairs)


def compared(measured: Sequence[Measured], pairs: Sequence[tuple[Measured, Measured]]) -> list[Row]:
    """The rows, each pair's first with its difference from the second, corrected over all the pairs."""
    differences = [_difference(a, b) for a, b in pairs]
    # An undefined test finds nothing, but still counts among those tried.
    adjusted = holm([each.p if math.isfinite(each.p) else 1.0 for each in differences])

    found = defaultdict(list)
    for (a, b), difference, p in zip(pairs, differences, adjusted, strict=True):
        found[a.row.id].append(
            Comparison(
                **bounds(difference),
                against=b.row.id,
                against_method=b.row.method,
                metric=a.row.primary_metric,
                p=number(difference.p),
                p_adjusted=p if math.isfinite(difference.p) else None,
                significant=p < LEVEL,
            )
        )
    return [each.row.model_copy(update={"comparisons": tuple(found[each.row.id])}) for each in measured]


def _is_tested(each: Measured) -> bool:
    row = each.row
    return row.split == "test" and each.scores is not None and not row.in_sample


def _is_baseline(row: Row, of: Row) -> bool:
    if row is of or of.method == "none" or (row.experiment, row.model) != (of.experiment, of.model):
        return False
    if row.method == "none":
        return True
    if of.control or of.method == "prompt":
        return False
    fits = row.checks in (None, of.method) and row.tuned_on in (None, of.tuned_on) and not row.runner_up
    return row.method == "prompt" or (row.control and fits)


def _difference(a: Measured, b: Measured) -> Difference:
    """On the examples that both rows have, joined by id."""
    theirs = set(b.examples)
    shared = [example for example in a.examples if example in theirs]
    if not shared or a.row.primary_metric != b.row.primary_metric:
        raise SteerEvalError(
            f"{a.row.id} and {b.row.id} share no examples or no metric, so cannot be compared"
        )
    return paired(_on(a, shared), _on(b, shared))


def _on(each: Measured, examples: Sequence[str]) -> Scores:
    scores = each.scores or Scores(())
    values = dict(zip(each.examples, scores.values, strict=True))
    return Scores(tuple(values[example] for example in examples), scores.aggregate)
