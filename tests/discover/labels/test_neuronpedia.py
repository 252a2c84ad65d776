import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from steer_eval.discover.labels.contexts import max_activations
from steer_eval.discover.labels.options import LabelOptions
from steer_eval.discover.labels.sources import labels_for
from steer_eval.errors import SteerEvalError

GEMMA, LLAMA = "tiny/1-gemmascope-res-16k", "tiny/1-llamascope-res-32k"


class Bucket(BaseHTTPRequestHandler):
    """S3's ListObjectsV2, with two keys a page, and GetObject."""

    def do_GET(self):
        self.server.paths.append(self.path)
        address = urlsplit(self.path)
        query = dict(parse_qsl(address.query))
        body = self.server.files.get(address.path[1:])
        if query.get("list-type") == "2":
            keys = sorted(key for key in self.server.files if key.startswith(query["prefix"]))
            start = int(query.get("continuation-token", "+/=0").removeprefix("+/="))
            page = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys[start : start + 2])
            more = start + 2 < len(keys)
            page += f"<IsTruncated>{str(more).lower()}</IsTruncated>"
            page += f"<NextContinuationToken>+/={start + 2}</NextContinuationToken>" * more
            body = f'<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{page}</ListBucketResult>'.encode()
        self.send_response(404 if body is None else 200)
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


def batch(source_id, index, **fields):
    model, source = source_id.split("/")
    row = {"modelId": model, "layer": source, "index": str(index), "embedding": "[0.1]", **fields}
    return gzip.compress(json.dumps(row).encode())


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.files, server.paths = {}, []
        for source in (GEMMA, LLAMA):
            server.files[f"v1/{source}/explanations/config.json"] = b"{}"
            for i in range(5):
                name = f"batch-{i}.jsonl.gz"
                server.files[f"v1/{source}/explanations/{name}"] = batch(source, i, description=f"label {i}")
                server.files[f"v1/{source}/features/{name}"] = batch(source, i, maxActApprox=100.0 * i)
        server.options = LabelOptions(neuronpedia_url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def found(labels):
    return [(label.index, label.text, label.max_activation) for label in labels.saes[0].labels]


def test_every_page_is_read_once_and_dead_features_are_left_out(bucket, make_sae):
    saes = [make_sae(hosted=GEMMA, unit_rows=True)]
    labels = labels_for(None, saes, bucket.options)
    assert found(labels) == [(i, f"label {i}", 100.0 * i) for i in range(1, 5)]
    bucket.paths.clear()
    assert labels_for(None, saes, bucket.options) == labels
    assert bucket.paths == []


@pytest.mark.parametrize(("source", "unit_rows"), [(LLAMA, True), (LLAMA, False), (GEMMA, False)])
def test_maxima_in_unknown_units_are_measured_instead(bucket, make_sae, tiny_lm, source, unit_rows):
    sae, texts = make_sae(hosted=source, unit_rows=unit_rows), ["The quick brown fox jumps over the dog."]
    assert found(labels_for(None, [sae], bucket.options)) == [(i, f"label {i}", None) for i in range(1, 5)]
    maxima = max_activations(tiny_lm(), sae, texts).tolist()
    expected = [(i, f"label {i}", maxima[i]) for i in range(1, 5) if maxima[i]]
    assert found(labels_for(tiny_lm(), [sae], bucket.options, texts)) == expected


def test_a_torn_download_is_not_kept_and_a_rerun_fetches_only_the_rest(bucket, make_sae):
    saes, key = [make_sae(hosted=GEMMA)], f"v1/{GEMMA}/features/batch-3.jsonl.gz"
    whole = bucket.files[key]
    bucket.files[key] = whole[:-10]
    with pytest.raises(SteerEvalError, match="batch-3"):
        labels_for(None, saes, bucket.options)
    bucket.files[key] = whole
    bucket.paths.clear()
    assert len(found(labels_for(None, saes, bucket.options))) == 4
    assert [path for path in bucket.paths if "?" not in path] == [f"/{key}", f"/{key.replace('h-3', 'h-4')}"]


def test_missing_and_foreign_labels_are_errors(bucket, make_sae):
    with pytest.raises(SteerEvalError, match="has no labels for tiny/1-other"):
        labels_for(None, [make_sae(hosted="tiny/1-other")], bucket.options)
    with pytest.raises(SteerEvalError, match="no Neuronpedia id"):
        labels_for(None, [make_sae()], bucket.options.model_copy(update={"labels": "neuronpedia"}))
    bucket.files[f"v1/{GEMMA}/explanations/batch-9.jsonl.gz"] = batch(LLAMA, 9, description="a")
    with pytest.raises(SteerEvalError, match=f"has labels of {LLAMA}"):
        labels_for(None, [make_sae(hosted=GEMMA)], bucket.options)
    bucket.files[f"v1/{LLAMA}/explanations/batch-9.jsonl.gz"] = None
    with pytest.raises(SteerEvalError, match=r"cannot download.*404"):
        labels_for(None, [make_sae(hosted=LLAMA)], bucket.options)
