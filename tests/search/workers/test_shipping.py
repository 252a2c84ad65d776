import shutil

import pytest

from steer_eval.search.workers import shipping
from steer_eval.search.workers.shipping import Delivery, Parcel

FILES = {"config.json": b"{}", "empty.txt": b"", "model.safetensors": bytes(range(25))}


@pytest.fixture(autouse=True)
def _cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STEER_EVAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shipping, "CHUNK_BYTES", 10)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def test_a_folder_is_copied_once_and_whole_without_its_training_state(tmp_path):
    write(tmp_path / "model", FILES | {"optimizer.pt": b"x", ".env": b"x", "checkpoint-1/config.json": b"x"})
    parcel = Parcel.of(str(tmp_path / "model"))
    chunks = list(parcel.chunks())
    assert not Delivery(parcel).begin()
    shutil.rmtree(tmp_path / "model")
    write(tmp_path / "model", {"config.json": b"another model"})

    for arrived in chunks[:3], chunks:
        delivery = Delivery(parcel)
        assert parcel.found() is None and delivery.begin()
        for chunk in arrived:
            delivery.append(*chunk)
    delivery.finish()
    assert {path.name: path.read_bytes() for path in parcel.found().iterdir()} == FILES
    assert not Delivery(parcel).begin()


def test_a_hub_id_stands_for_the_drivers_download(tmp_path, monkeypatch):
    commit = "0" * 40
    repository = tmp_path / "hub" / "models--lab--model"
    write(repository, {"refs/main": commit.encode(), f"snapshots/{commit}/config.json": b"{}"})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert Parcel.of("lab/model").path == repository / "snapshots" / commit
    assert Parcel.of("lab/other") is None
