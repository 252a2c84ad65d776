import random
from collections import Counter

import pytest

from steer_eval.data.splits import check_split, partition
from steer_eval.errors import SteerEvalError


def test_single_rows_fill_the_shares_exactly():
    assert Counter(partition(range(200))) == {"train": 120, "validation": 30, "test": 50}
    assert Counter(partition(range(10), {"train": 4, "validation": 1})) == {"train": 8, "validation": 2}


@pytest.mark.parametrize("seed", range(20))
def test_groups_stay_whole_whatever_the_order_of_rows(seed):
    rng = random.Random(seed)
    groups = [f"group {rng.randrange(60)}" for _ in range(rng.randrange(1, 300))]
    pairs = set(zip(groups, partition(groups), strict=True))
    assert len(pairs) == len(set(groups))
    rng.shuffle(groups)
    assert set(zip(groups, partition(groups), strict=True)) == pairs


def test_the_seed_changes_the_partition():
    assert partition(range(50), seed=1) != partition(range(50))


def test_a_misspelt_split_names_the_right_one():
    with pytest.raises(SteerEvalError, match="did you mean 'validation'"):
        check_split("valid")
