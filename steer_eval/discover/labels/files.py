"""From label files to the labels of given SAEs. Labels of any other SAE are never used."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from steer_eval.discover.labels.labels import Kind, Label, SaeIdentity, SaeLabels, restore
from steer_eval.discover.labels.rows import LabelRow, layer_of_file, parse_row, read_rows
from steer_eval.errors import SteerEvalError
from steer_eval.userfiles import MAX_TEXT_BYTES, read_yaml

ROW_SUFFIXES = (".csv", ".tsv", ".jsonl", ".jsonl.gz")
# What else lies in a download of Neuronpedia's export.
_NOT_LABELS = {"activations", "model", "release", "source", "sourceset", "inference_hosts"}


def label_files(name: str) -> list[Path]:
    """Needs no SAE, so a command can report a wrong path before it loads one."""
    path = Path(name).expanduser()
    if not path.exists():
        raise SteerEvalError(f"labels: {name} is not neuronpedia, corpus, or an existing file or folder")
    if not path.is_dir():
        if not path.name.lower().endswith((*ROW_SUFFIXES, ".json")):
            raise SteerEvalError(f"{name}: a label file's name ends in {', '.join(ROW_SUFFIXES)} or .json")
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.name.lower().endswith((*ROW_SUFFIXES, ".json"))
        and file.name not in ("cfg.json", "config.json", "training.json")
        and not any(part.split(".")[0] in {"", *_NOT_LABELS} for part in file.relative_to(path).parts)
    ]
    if not files:
        raise SteerEvalError(f"{name} holds no label file ({', '.join(ROW_SUFFIXES)} or .json)")
    return files


def read_labels(name: str, saes: Sequence[SaeIdentity], same_units: Collection[str]) -> list[SaeLabels]:
    """`same_units` holds the fingerprints of the SAEs whose activations are in Neuronpedia's units."""
    saved: list[SaeLabels] = []
    rows: list[LabelRow] = []
    for file in label_files(name):
        if file.suffix.lower() != ".json":
            rows += read_rows(file)
        elif isinstance(document := read_yaml(file, MAX_TEXT_BYTES), list):
            layer = layer_of_file(file)
            rows += (parse_row(row, f"{file}, item {n}", layer) for n, row in enumerate(document, 1))
        else:
            saved += restore(list[SaeLabels], document, file, "saes")
    if len(saes) > 1 and (loose := next((r for r in rows if r.layer is None and r.sae is None), None)):
        raise SteerEvalError(
            f"{loose.where}: this label could be for any of {len(saes)} SAEs; add a layer column, "
            "or name the file as in layer_12.csv"
        )

    source = os.path.abspath(Path(name).expanduser())  # noqa: PTH100
    found = []
    for sae in saes:
        ours = [part for part in saved if part.sae.fingerprint == sae.fingerprint]
        theirs = [row for row in rows if _is_for(row, sae)]
        if len(ours) + bool(theirs) > 1:
            raise SteerEvalError(f"{name} holds several sets of labels for {sae.name}; name one file")
        if not ours and not theirs:
            raise SteerEvalError(_refusal(name, sae, saved, rows))
        if ours:
            for label in ours[0].labels:
                _check_index(label.index, sae, name)
        found.append(ours[0] if ours else from_rows(theirs, sae, source, sae.fingerprint in same_units))
    return found


def _is_for(row: LabelRow, sae: SaeIdentity) -> bool:
    hosted = sae.neuronpedia_id
    names = (None, sae.fingerprint, sae.name, hosted, hosted and hosted.partition("/")[2])
    return row.layer in (None, sae.layer) and row.sae in names


def _refusal(name: str, sae: SaeIdentity, saved: Iterable[SaeLabels], rows: Iterable[LabelRow]) -> str:
    others = [f"{part.sae.name} (fingerprint {part.sae.fingerprint})" for part in saved]
    others += dict.fromkeys(
        ", ".join(filter(None, [row.sae, None if row.layer is None else f"layer {row.layer}"]))
        for row in rows
    )
    if not others:
        return f"{name} holds no labels"
    hosted = f"Neuronpedia id {sae.neuronpedia_id}" if sae.neuronpedia_id else "no Neuronpedia id"
    return (
        f"{name} has labels of another SAE: {'; '.join(others[:4])}{'; ...' if others[4:] else ''}. "
        f"It has none for {sae.name} (layer {sae.layer}, {hosted}, fingerprint {sae.fingerprint})"
    )


def _check_index(index: int, sae: SaeIdentity, where: str) -> None:
    if not 0 <= index < sae.d_sae:
        raise SteerEvalError(
            f"{where}: feature {index}, but {sae.name} has {sae.d_sae} features (0..{sae.d_sae - 1}); "
            "these labels are for another SAE, or count from 1"
        )


def from_rows(rows: Sequence[LabelRow], sae: SaeIdentity, source: str, same_units: bool) -> SaeLabels:
    """The labels in one SAE's rows, without features whose maximum says that they are dead."""
    texts: dict[int, set[str]] = defaultdict(set)
    maxima: dict[int, float] = {}
    for row in rows:
        _check_index(row.index, sae, row.where)
        if row.text:
            texts[row.index].add(row.text)
        if row.maximum is not None and maxima.setdefault(row.index, row.maximum) != row.maximum:
            raise SteerEvalError(f"{row.where}: feature {row.index} has two different maximum activations")
    if not any(maxima.values()):
        # A column of zeros was never filled in.
        maxima = {}
    complete = texts.keys() <= maxima.keys()
    usable = complete and (same_units or not any(r.from_neuronpedia and r.maximum is not None for r in rows))
    labels = tuple(
        Label(index, text, maxima[index] if usable else None)
        for index in sorted(texts)
        if maxima.get(index, 1) > 0
        for text in sorted(texts[index])
    )
    if not labels:
        raise SteerEvalError(f"{source} holds no label of a live feature of {sae.name}")
    if any(row.sae is None for row in rows):
        source += " (names no SAE)"
    kind: Kind = "neuronpedia" if all(row.from_neuronpedia and row.sae for row in rows) else "user's"
    return SaeLabels(sae, kind, source, source if usable else None, complete, labels)
