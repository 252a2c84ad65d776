import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from steer_eval.discover import average_precision as module
from steer_eval.discover.average_precision import average_precision


@pytest.mark.parametrize("seed", range(12))
def test_equals_scikit_learn_with_ties_across_chunks(seed, monkeypatch):
    monkeypatch.setattr(module, "_CHUNK_VALUES", 200)
    random = np.random.default_rng(seed)
    texts = int(random.integers(3, 90))
    labels = random.permutation([0, 1, 255, *random.choice([0, 1, 255], texts - 3)])
    awkward = np.array([0.0, -0.0, 1e-45, -1e-45, 1, 1 + 2**-23, -1, -1 - 2**-23, 3e38, -3e38], np.float32)
    smooth = random.standard_normal((texts, 4))
    columns = smooth, smooth.round(), np.ones((texts, 3)), random.choice(awkward, (texts, 4))
    responses = np.hstack(columns).astype(np.float32)
    before = responses.copy()

    found = average_precision(responses, labels, [255, 0])

    expected = [
        [average_precision_score(labels == target, unit.astype(float)) for unit in responses.T]
        for target in (255, 0)
    ]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)
    np.testing.assert_array_equal(responses, before)


def test_worked_example():
    responses = np.array([[3], [2], [2], [1]], dtype=np.float32)
    assert average_precision(responses, np.array([1, 1, 0, 1]), [1]) == pytest.approx((1 + 2 / 3 + 3 / 4) / 3)
