"""Small tasks of each request type, as a user would write them."""

import json

WORDS = ["river", "stone", "apple", "cloud", "night", "green", "house", "music"]


def write_tasks(folder, rows=6):
    """`choose`, `write`, `sample` and `read`, in a folder for `include_path`."""
    docs = [
        {
            "text": " ".join(WORDS[(n + k) % 8] for k in range(1 + n % 7)) + f" {n}",
            "options": [WORDS[n % 8], "no"],
            "label": n % 2,
        }
        for n in range(rows)
    ]
    (folder / "docs.jsonl").write_text("\n".join(map(json.dumps, docs)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(folder / "docs.jsonl")},
            "cache_dir": str(folder / "cache"),
        },
        "test_split": "test",
        "doc_to_text": "Words: {{text}}\nNext:",
        "doc_to_target": "{{options[0]}}",
    }
    generative = {"output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]}
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "{{options}}",
            "doc_to_target": "label",
        },
        "write": generative | {"generation_kwargs": {"until": ["e", "\n\n"], "max_gen_toks": 12}},
        "sample": generative
        | {
            "repeats": 2,
            "generation_kwargs": {"until": [], "max_gen_toks": 8, "do_sample": True, "temperature": 1.0},
        },
        "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"},
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))
    return folder


def responses(result):
    """Every response of a result as one flat list, for `pytest.approx`."""
    flat = []
    for _, samples in sorted(result["samples"].items()):
        for response in (one for sample in samples for repeats in sample["resps"] for one in repeats):
            flat += response if isinstance(response, tuple | list) else [response]
    return flat
