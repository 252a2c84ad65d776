"""What a search maximises, as a score on each example."""

from steer_eval.errors import SteerEvalError
from steer_eval.harness.metric_keys import higher_is_better, metric_keys, primary_metric
from steer_eval.harness.prepared import Prepared, Result
from steer_eval.scoring.statistics import Scores, weighted_sum

_TRANSLATION = {"clean_lang_acc,first_line", "chrf,first_line", "bleu,full"}


def only_task(prepared: Prepared) -> str:
    if len(prepared.tasks) > 1:
        first, *others = prepared.tasks
        raise SteerEvalError(f"choose on one task, not on a group: {first} or one of {len(others)} others")
    return next(iter(prepared.tasks))


def objective_name(result: Result, task: str, objective: str) -> str:
    """Says what `default` comes to on this task."""
    if objective != "default":
        return objective
    translation = set(metric_keys(result, task)) >= _TRANSLATION
    return "clean_lang_acc × (1 + chrf/100), first_line" if translation else primary_metric(result, task)


def objective_scores(prepared: Prepared, result: Result, objective: str = "default") -> Scores:
    """Higher is better. `objective` is `default`, `paper`, or a metric such as `acc` or `bleu,full`."""
    task = only_task(prepared)
    keys = metric_keys(result, task)

    def scores(key: str) -> Scores:
        return prepared.scores(result, task, key)

    translation = set(keys) >= _TRANSLATION
    if objective == "paper":
        # Zwirner et al., sections 4.4.1 and 4.4.2.
        if translation:
            return weighted_sum([(100, scores("lang_acc,full")), (1, scores("bleu,full"))])
        return scores(_full_key("lang_acc", keys))
    if objective == "default" and translation:
        return _clean_translation(scores("clean_lang_acc,first_line"), scores("chrf,first_line"))
    key = primary_metric(result, task) if objective == "default" else _full_key(objective, keys)
    found = scores(key)
    if objective == "default" and None in found.values:
        # Which metric comes first would change with the examples, from one round of a race to the next.
        raise SteerEvalError(f"{task} gives {key} on only some examples; name a metric as the objective")
    return found if higher_is_better(result, task, key) else weighted_sum([(-1, found)])


def _clean_translation(clean: Scores, chrf: Scores) -> Scores:
    """Nothing for a loop, a single word or the wrong language; else 1, plus the sentence's chrF out of 1."""
    each = (Scores((counts,), chrf.aggregate).value for counts in chrf.values)
    return Scores(tuple(ok * (1 + quality / 100) for ok, quality in zip(clean.values, each, strict=True)))


def _full_key(metric: str, keys: list[str]) -> str:
    matches = [key for key in keys if key.partition(",")[0] == metric]
    if len(matches) > 1:
        raise SteerEvalError(f"objective {metric} is ambiguous: choose {' or '.join(matches)}")
    return matches[0] if matches else metric
