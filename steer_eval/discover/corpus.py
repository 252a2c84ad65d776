"""The texts that finding and training read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from steer_eval.data.parallel import load_parallel
from steer_eval.data.sources import describe_files
from steer_eval.discover.options import CorpusOptions, FindOptions, TextOptions
from steer_eval.errors import SteerEvalError
from steer_eval.userfiles import read_lines

T = TypeVar("T")
POSITIVE = "positive"


@dataclass(frozen=True)
class Corpus:
    groups: Mapping[str, Sequence[str]]
    """The texts of each language or file."""
    source: str

    @property
    def texts(self) -> list[str]:
        return [text for group in self.groups.values() for text in group]

    @property
    def labels(self) -> list[int]:
        """For each of `texts`, its group's number."""
        return [number for number, group in enumerate(self.groups.values()) for _ in group]


def evenly_spaced(items: Sequence[T], count: int | None) -> list[T]:
    """At most `count` items from all over: a corpus is often ordered by topic."""
    count = min(count or len(items), len(items))
    return [items[place * len(items) // count] for place in range(count)]


def _parallel(options: CorpusOptions) -> Corpus:
    found = load_parallel(options.corpus, options.languages, options.split)
    groups = {language: evenly_spaced(texts, options.sentences) for language, texts in found.texts.items()}
    return Corpus(groups, found.source)


def _files(paths: Mapping[str, Path], sentences: int | None) -> Corpus:
    groups = {}
    for name, path in paths.items():
        if path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl"):
            raise SteerEvalError(f"{path}: give a plain text file with one text a line, not a table")
        if not (texts := [text for line in read_lines(path) if (text := line.strip())]):
            raise SteerEvalError(f"{path} holds no text; write one text a line")
        groups[name] = evenly_spaced(texts, sentences)
    files = [path.expanduser().resolve() for path in paths.values()]
    return Corpus(groups, describe_files("own text", files))


def read_corpus(options: FindOptions | TextOptions) -> Corpus:
    """Needs no model, so a command can report bad text before it loads one."""
    if isinstance(options, TextOptions):
        if options.texts:
            return _files({str(path): path for path in options.texts}, options.sentences)
    elif options.positive and options.negative:
        corpus = _files({POSITIVE: options.positive, "negative": options.negative}, options.sentences)
        if sorted(corpus.groups[POSITIVE]) == sorted(corpus.groups["negative"]):
            raise SteerEvalError(f"{options.positive} and {options.negative} hold the same texts")
        return corpus
    return _parallel(options)
