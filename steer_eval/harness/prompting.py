"""Continue plain prompts, outside any task."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.instance import Instance

from steer_eval.harness.answering import respond, succeeded
from steer_eval.harness.calls import calls_for
from steer_eval.harness.model import SteeredHF
from steer_eval.steering.steering import Steering


def continuations(
    lm: SteeredHF,
    steerings: Sequence[Steering | None],
    prompts: Sequence[str],
    settings: dict[str, Any],
    seed: int,
) -> list[list[str]]:
    """Each steering's output for each prompt. `settings` are a task's `generation_kwargs`."""
    for steering in steerings:
        lm.check(steering)
    instances = [Instance("generate_until", {}, (prompt, settings), 0) for prompt in prompts]
    calls = calls_for(lm, "generate_until", instances, seed)
    return [succeeded(outcome).values for outcome in respond(lm, lm.compute, steerings, calls)]
