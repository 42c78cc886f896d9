import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from sb3_ext.observations import ObservationBatch, ObservationCodec, RowCache, merge_duplicates

SPACES = [
    spaces.Box(-1, 1, (3,)),
    spaces.Box(-1, 1, (2, 3), np.float64),
    spaces.Box(0, 255, (3, 19, 21), np.uint8),
    spaces.Discrete(5),
    spaces.MultiDiscrete([3, 4]),
    spaces.MultiBinary(5),
    spaces.Dict(flags=spaces.MultiBinary(3), place=spaces.Discrete(9), view=spaces.Box(0, 1, (20, 20))),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_keys_decode_to_the_same_observations(space):
    codec, batched = ObservationCodec(space), batch_space(space, 4)
    batched.seed(0)
    observations = batched.sample()
    expected = dict(observations) if space is SPACES[-1] else observations
    np.testing.assert_equal(codec.decode(codec.encode(observations)), expected)


def test_any_mix_of_sparse_and_dense_rows_is_exact_to_the_bit():
    rng, codec = np.random.default_rng(0), ObservationCodec(spaces.Box(-9, 9, (20, 20)))
    rows = np.zeros((401, 400), np.float32)
    for count, row in enumerate(rows):
        row[rng.choice(400, count, replace=False)] = rng.choice([-0.0, 1e-42, np.nan, 3.3], count)
    keys = codec.encode(rows.reshape(-1, 20, 20))
    assert [len(keys[count]) for count in (0, 1, 100, 101)] == [0, 8, 800, 1600]
    assert codec.decode(keys).tobytes() == rows.tobytes()


def test_duplicates_merge_in_order_of_first_use():
    distinct, rows = merge_duplicates([b"b", b"a", b"b", b"", b"a"])
    assert (distinct, rows.tolist()) == ([b"b", b"a", b""], [0, 1, 0, 2, 1])


def numbers(*values):
    codec = ObservationCodec(spaces.Box(0, 1e6, (1,)))
    return ObservationBatch(codec.encode(np.array(values)[:, None]), codec, th.device("cpu"))


def test_the_cache_computes_each_row_once():
    computed = []
    cache = RowCache(lambda batch: computed.extend(batch.inputs[:, 0].tolist()) or 2 * batch.rows)
    assert cache(numbers(1, 2, 1))[:, 0].tolist() == [2, 4, 2]
    assert cache(numbers(5, 2, 4, 3, 1))[:, 0].tolist() == [10, 4, 8, 6, 2]
    assert computed == [1, 2, 5, 4, 3]


def test_the_cache_stays_bounded_when_nothing_repeats():
    cache = RowCache(lambda batch: 2 * batch.rows, max_bytes=2000)
    for value in range(300):
        assert cache(numbers(value, 0))[:, 0].tolist() == [2 * value, 0]
    assert len(cache._table) < 40
