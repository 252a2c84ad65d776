import gzip
import json
import random
from dataclasses import replace

import pytest

from steer_eval.discover.labels import rows
from steer_eval.discover.labels.files import read_labels
from steer_eval.discover.labels.labels import Labels, SaeIdentity
from steer_eval.errors import SteerEvalError

SAE = SaeIdentity("release:layer_20", 20, 16384, "f" * 32, "gemma-2-2b/20-gemmascope-res-16k")
NEXT = SaeIdentity("release:layer_21", 21, 16384, "e" * 32, "gemma-2-2b/21-gemmascope-res-16k")
CLEAN = [(7, "dogs, wolves"), (1000, "no"), (1234, "café talk")]


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def hosted(index, source="20-gemmascope-res-16k", model="gemma-2-2b", **fields):
    return {"id": "x", "modelId": model, "layer": source, "index": str(index), **fields}


@pytest.fixture
def read(tmp_path):
    def read(name, content, saes=(SAE,), same_units=()):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(data)
        return read_labels(str(tmp_path / name), saes, same_units)

    return read


def pairs(part):
    return [(label.index, label.text) for label in part.labels]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'index,label\n7,"dogs, wolves"\n1000,no\n1234,café talk\n9,\n'),
        (
            "a.CSV",
            "\ufeffMine;\r\n\r\nFeature ID;Label\r\n1.234;café talk\r\n;\r\n7;dogs, wolves\r\n1.000;no",
        ),
        ("a.csv", 'Label,Index\n"dogs,\n wolves",7\nno,"1,000"\ncafé talk,"1,234"\n'),
        (
            "a.csv",
            ',index,label,layer\n0,7.0,"dogs, wolves",20.0\n1,1000.0,no,20.0\n2,1234.0,café talk,20.0\n',
        ),
        ("a.csv", 'index,label\n7.000,"dogs, wolves"\n1000.000,no\n1234.000,café talk\n'),
        ("a.tsv", "feature\tlabel\n20/7\tdogs, wolves\n20/1000\tno\n20/1234\tcafé talk\n21/3\tcats\n"),
        (
            "a.jsonl",
            "\ufeff" + jsonl(*({"Index": i, "Label": t} for i, t in CLEAN * 2)).replace("\n", "\r\n\n"),
        ),
        ("a.json", json.dumps([{"feature": i, "explanation": t, "sae": SAE.name} for i, t in CLEAN])),
        ("a.jsonl.gz", gzip.compress(jsonl(*(hosted(i, description=t) for i, t in CLEAN)).encode())),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_file_as_people_save_it_gives_the_clean_labels(read, name, content):
    assert pairs(read(name, content)[0]) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", jsonl(hosted(1, "21-gemmascope-res-16k", description="a")), "another SAE: gemma-2-2b/21"),
        ("a.jsonl", jsonl(hosted(1, "20-gemmascope-res-65k", description="a")), "another SAE"),
        ("a.jsonl", jsonl(hosted(1, model="gemma-2-9b", description="a")), "another SAE: gemma-2-9b"),
        ("a.csv", "feature,label\ngemma-2-9b/20-gemmascope-res-16k/1,a", "another SAE"),
        ("a.csv", "index,label,layer\n1,a,19", "another SAE: layer 19"),
        ("layer_19.csv", "index,label\n1,a", "another SAE: layer 19"),
        ("a.csv", "index,label,sae\n1,a,other", "another SAE: other"),
        ("a.csv", "index,label\n1,a\n16384,b", r"line 3: feature 16384.*0\.\.16383"),
        ("a.csv", "index,label\n-1,a", "whole number"),
        ("a.csv", "index,label\n1.5,a", "whole number"),
        ("a.csv", "index,label\n1.000,a\n2.000,b", "could be in thousands"),
        ("a.csv", "index,feature,label\n0,17,a", "index and feature differ"),
        ("a.csv", "index,label\n1,dogs, wolves", "quotation marks"),
        ("a.csv", "1,a\n2,b", "no header"),
        ("a.csv", "index,label\n", "holds no labels"),
        ("a.jsonl", '{"index": 1, "label": "a"}\n{"index": 2, "la', "line 2: not JSON"),
        ("a.jsonl", '{"index": true, "label": "a"}', "finite number"),
        ("a.jsonl", '{"index": 1, "label": ["a"]}', "must be text"),
        ("a.jsonl", '{"index": 1, "name": "a"}', "no label"),
        ("a.jsonl", '{"index": 1, "label": "é"}'.encode("cp1252"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"index": 1, "label": "a"}\n')[:-9], "cannot read"),
        ("a.json", '{"format": 2, "saes": []}', "format is 2"),
        ("a.xlsx", "", "name ends in"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_refusals_name_the_cause(read, name, content, message):
    with pytest.raises(SteerEvalError, match=message):
        read(name, content)


def test_a_line_past_the_limit_is_refused(read):
    with pytest.raises(SteerEvalError, match="too large"):
        read("a.jsonl.gz", gzip.compress(b" " * (rows.MAX_LINE_CHARACTERS + 1)))


def test_a_file_that_names_no_sae_serves_one_sae_and_says_so(read):
    assert read("a.csv", "index,label\n1,a")[0].source.endswith("(names no SAE)")
    with pytest.raises(SteerEvalError, match="any of 2 SAEs"):
        read("a.csv", "index,label\n1,a", [SAE, NEXT])


def test_hosted_labels_are_refused_for_an_sae_that_is_not_hosted(read):
    with pytest.raises(SteerEvalError, match="no Neuronpedia id"):
        read("a.jsonl", jsonl(hosted(1, description="a")), [replace(SAE, neuronpedia_id=None)])


def test_a_folder_gives_each_layer_its_own_labels(tmp_path):
    files = {
        "layer_21.csv": "index,label\n1,cats",
        "x/explanations/batch-0.jsonl": jsonl(hosted(1, description="dogs"), hosted(2, description="dead")),
        "x/features/batch-0.jsonl": jsonl(hosted(1, maxActApprox=3.5), hosted(2, maxActApprox=0)),
        "x/activations/batch-0.jsonl": jsonl(hosted(1, tokens=[])),
        "x/source.jsonl": jsonl({"id": "x"}),
        "._layer_21.csv": "\0",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    first, second = read_labels(str(tmp_path), [SAE, NEXT], {SAE.fingerprint})
    assert (pairs(first), pairs(second)) == ([(1, "dogs")], [(1, "cats")])
    assert (first.labels[0].max_activation, first.dead_left_out, second.dead_left_out) == (3.5, True, False)


def test_a_users_own_maxima_are_taken_as_given(read):
    (part,) = read("a.csv", "index;label;max activation\n1;a;2,5\n2;b;0")
    assert [(label.index, label.max_activation) for label in part.labels] == [(1, 2.5)]


def test_our_file_keeps_any_text_and_is_bound_to_the_weights(read, tmp_path):
    rng = random.Random(0)
    records = [{"index": i, "label": "x" + "".join(rng.choices('a",;=\\é猫{', k=9))} for i in range(50)]
    parts = read("a.jsonl", jsonl(*records))
    assert pairs(parts[0]) == [(record["index"], record["label"]) for record in records]
    Labels(tuple(parts), "any").save(file := tmp_path / "ours.json")
    assert read_labels(str(file), [SAE], ()) == parts
    with pytest.raises(SteerEvalError, match="another SAE"):
        read_labels(str(file), [replace(SAE, fingerprint="0" * 32)], ())


def test_a_real_export(real_data):
    sae = SaeIdentity("real", 24, 262144, "", "gemma-3-12b-it/24-gemmascope-2-res-262k")
    (file,) = (real_data / "feature_labels").iterdir()
    records = map(json.loads, file.read_text().splitlines())
    expected = sorted((int(record["index"]), " ".join(record["description"].split())) for record in records)
    (part,) = read_labels(str(file), [sae], ())
    assert (pairs(part), part.kind) == (expected, "neuronpedia")
    with pytest.raises(SteerEvalError, match="another SAE"):
        read_labels(str(file), [SAE], ())
