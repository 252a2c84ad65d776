import pytest

from steer_eval.sae.loaded import from_sae_lens
from tests.saes import tiny_sae


@pytest.fixture(autouse=True)
def empty_cache(isolated_chat):
    pass


@pytest.fixture(scope="session")
def make_sae():
    def make(layer=1, hosted=None, unit_rows=False, **settings):
        sae = tiny_sae(f"blocks.{layer}.hook_resid_post", metadata={"neuronpedia_id": hosted}, **settings)
        if unit_rows:
            sae.W_dec /= sae.W_dec.norm(dim=-1, keepdim=True)
        return from_sae_lens(sae, f"tiny:layer_{layer}")

    return make
