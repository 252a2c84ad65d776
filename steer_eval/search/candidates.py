"""The steerings that a sweep's options name."""

from collections.abc import Iterable
from pathlib import Path

import torch

from steer_eval.discover.found import SCORES
from steer_eval.errors import SteerEvalError
from steer_eval.folders import require_finished
from steer_eval.search.options import CandidateOptions
from steer_eval.steering.sites import layer_of
from steer_eval.steering.steering import Steering

MAX_CANDIDATES = 100_000
_IN_FOLDERS = (".safetensors", ".yaml", ".yml", ".json", ".csv", ".pt")


def gather_candidates(options: CandidateOptions, language: str | None = None) -> list[Steering]:
    """Distinct steerings. A folder's files for another language than `language` are left out."""
    if (options.sae or options.sae_id) and not options.feature:
        raise SteerEvalError(
            "--sae would have no effect without --feature; steering files name their own SAE"
        )
    # A feature with no weight takes each strength as its weight.
    unit = 1.0 if options.strengths else None
    found = [Steering.from_features(spec, options.sae, options.sae_id, unit) for spec in options.feature]
    for path in options.candidates:
        found += _in_folder(path, language) if path.is_dir() else [Steering.load(path)]
    if not found:
        raise SteerEvalError("there is nothing to sweep: give --candidates or --feature")

    if options.layers:
        for layer in set(options.layers) - {layer for steering in found for layer in layers_of(steering)}:
            raise SteerEvalError(f"no candidate edits layer {layer}; --move-to tries them at another layer")
        found = [steering for steering in found if set(layers_of(steering)) <= set(options.layers)]
    count = len(found) * max(1, len(options.move_to)) * max(1, len(options.strengths))
    if not 0 < count <= MAX_CANDIDATES:
        raise SteerEvalError(f"that makes {count:,} candidates; a sweep takes 1 to {MAX_CANDIDATES:,}")
    if options.move_to:
        found = [_moved(steering, layer) for steering in found for layer in options.move_to]
    if options.strengths:
        found = [steering.scaled(strength) for steering in found for strength in options.strengths]
    if options.positions:
        found = [steering.with_positions(options.positions) for steering in found]
    return distinct(found)


def distinct(steerings: Iterable[Steering]) -> list[Steering]:
    """The first of any that do the same."""
    first: dict[str, Steering] = {}
    for steering in steerings:
        first.setdefault(steering.fingerprint, steering)
    return list(first.values())


def layers_of(steering: Steering) -> list[int]:
    return sorted({layer for edit in steering.edits if (layer := layer_of(edit.site)) is not None})


def _in_folder(folder: Path, language: str | None) -> list[Steering]:
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix in _IN_FOLDERS
        and path.name not in (SCORES, "sweep.json")
        and not path.name.startswith("results_")
        # Hidden folders hold what an unfinished `find` has so far.
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    for each in {folder, *(path.parent for path in files)}:
        require_finished(each)
    steerings = [Steering.load(path) for path in files]
    kept = [s for s in steerings if language is None or s.provenance.get("language") in (None, language)]
    if not kept:
        raise SteerEvalError(f"{folder} holds no steering files{f' for {language}' if steerings else ''}")
    return kept


def _moved(steering: Steering, layer: int) -> Steering:
    edits = [edit.affine(edit.width) if edit.width else None for edit in steering.edits]
    shifts = [edit[1] for edit in edits if edit and edit[0] is None]
    if len(shifts) < len(edits) or len({edit.site for edit in steering.edits}) > 1:
        raise SteerEvalError(f"--move-to: {steering.name} does more than add a vector at one site")
    notes = {**steering.provenance, "name": f"{steering.name} at {layer}", "layer": layer, "file": None}
    return Steering(Steering.from_vector(layer, torch.stack(shifts).sum(0)).edits, steering.positions, notes)
