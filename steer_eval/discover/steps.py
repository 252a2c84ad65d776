"""Run the steps of a search over one pass, and keep each as it ends."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from steer_eval.discover.found import SCORES, read_found, write_found
from steer_eval.discover.options import FindOptions
from steer_eval.discover.parts import Parts
from steer_eval.discover.spread import Recording, record_on
from steer_eval.progress import OnProgress
from steer_eval.steering.steering import Steering


@dataclass(frozen=True)
class Step:
    """One method at one layer: what the pass has to record for it, and how it then finds its steerings."""

    key: tuple[object, ...]
    run: Callable[[Recording], Iterable[Steering]]
    token_sites: Sequence[str] = ()
    mean_sites: Sequence[str] = ()
    mean_texts: frozenset[int] = frozenset()


def run_steps(
    lm: Any,
    rows: Sequence[Sequence[int]],
    steps: Sequence[Step],
    options: FindOptions,
    parts: Parts | None,
    on_progress: OnProgress,
) -> list[Steering]:
    """One pass serves all the steps that `parts` does not hold yet."""
    folders = {step.key: parts.folder(*step.key) for step in steps} if parts else {}
    found = {key: read_found(folder) for key, folder in folders.items() if (folder / SCORES).exists()}
    if waiting := [step for step in steps if step.key not in found]:
        with record_on(
            lm,
            rows,
            token_sites=[site for step in waiting for site in step.token_sites],
            mean_sites=[site for step in waiting for site in step.mean_sites],
            mean_texts=frozenset(text for step in waiting for text in step.mean_texts),
            batch_tokens=options.batch_tokens,
            on_progress=on_progress,
        ) as activations:
            on_progress("Scoring", len(found), len(steps))
            for step in waiting:
                found[step.key] = list(step.run(activations))
                if folders:
                    write_found(found[step.key], options, folders[step.key])
                on_progress("Scoring", len(found), len(steps))
    return [steering for step in steps for steering in found[step.key]]
