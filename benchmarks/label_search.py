"""Time a search of 65,536 labels, beside sentence-transformers' own `semantic_search`.

A search's time does not depend on the vectors' values, so by default the cached index is filled with random
unit vectors, and only the queries and each file's first label are embedded. `--embed` embeds every label.
"""

import argparse
import os
import random
import statistics
import tempfile
from functools import partial

import safetensors.torch
import torch
from sentence_transformers import util

from benchmarks.timing import timed
from steer_eval.discover.labels.labels import Label, Labels, SaeIdentity, SaeLabels
from steer_eval.discover.labels.options import LabelOptions
from steer_eval.discover.labels.search import CHUNK, LabelIndex, chunk_file, load_embedder
from steer_eval.llm.cache import CACHE_VARIABLE
from steer_eval.userfiles import write_atomic

WORDS = "cause effect people emotion order time material power owner praise doubt place number law music"


def phrases(count, length, seed):
    rng, found = random.Random(seed), set()
    while len(found) < count:
        found.add(" ".join(rng.choices(WORDS.split(), k=length)))
    return sorted(found)


def fill_cache(model, texts):
    embedder = load_embedder(model)
    for start in range(0, len(texts), CHUNK):
        chunk = texts[start : start + CHUNK]
        first = embedder.encode_document(chunk[:1], convert_to_tensor=True).cpu()
        vectors = torch.cat([first, torch.randn(len(chunk) - 1, first.shape[1])])
        content = safetensors.torch.save({"vectors": torch.nn.functional.normalize(vectors, dim=-1)})
        write_atomic(chunk_file(model, chunk), content)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, default=65536)
    parser.add_argument("--queries", type=int, default=30)
    parser.add_argument("--model", default=LabelOptions().embedding_model)
    parser.add_argument("--embed", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    texts, queries = phrases(args.labels, 7, seed=0), phrases(args.queries, 14, seed=1)
    sae = SaeIdentity("benchmark", 0, len(texts), "", None)
    part = SaeLabels(sae, "user's", "generated", None, True, tuple(map(Label, range(len(texts)), texts)))
    labels, embedder = Labels((part,), args.model), load_embedder(args.model)

    with tempfile.TemporaryDirectory() as cache:
        os.environ[CACHE_VARIABLE] = cache
        if args.embed:
            print(f"embedding every label: {timed(partial(LabelIndex, labels))[0]:.1f} s")
        else:
            fill_cache(args.model, texts)
        seconds, index = timed(partial(LabelIndex, labels))
        files = [
            chunk_file(args.model, texts[start : start + CHUNK]) for start in range(0, len(texts), CHUNK)
        ]
        vectors = torch.cat([safetensors.torch.load_file(file)["vectors"] for file in files])
    print(f"{len(texts)} labels, {torch.get_num_threads()} threads; cached index read in {seconds:.2f} s")

    def ours(query):
        return [match.index for match in index.search(query, 20)]

    def plain(query):
        hits = util.semantic_search(embedder.encode(query, convert_to_tensor=True).cpu(), vectors, top_k=20)
        return [hit["corpus_id"] for hit in hits[0]]

    runs = [[timed(partial(search, query)) for search in (ours, plain)] for query in queries]
    for name, results in zip(("steer-eval", "semantic_search"), zip(*runs, strict=True), strict=True):
        times = [1000 * seconds for seconds, _ in results]
        print(f"{name}: median {statistics.median(times):.1f} ms, slowest {max(times):.1f} ms")
    print(f"the same top 20 for {sum(a[1] == b[1] for a, b in runs)} of {len(runs)} queries")
    sample = phrases(512, 7, seed=2)
    print(f"embedding: {512 / timed(lambda: embedder.encode(sample, batch_size=128))[0]:.0f} labels/s")


if __name__ == "__main__":
    main()
