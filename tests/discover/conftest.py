import functools

import pytest


@pytest.fixture(scope="session")
def tiny_lm(tiny_folder):
    from lm_eval.models.huggingface import HFLM

    return functools.cache(lambda name="llama": HFLM(tiny_folder(name), device="cpu", dtype="float32"))
