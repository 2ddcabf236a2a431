"""Whether one side ever computed some numbers."""

import numpy as np
import pytest

from pytest_parity.agreement.pool import Pool
from pytest_parity.backends.sketches import KEPT, largest_magnitudes

TOLERANCE = 3e-5


def pool_of(*results, loops=()):
    return Pool(dict(enumerate(map(largest_magnitudes, results))), loops, TOLERANCE)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


@pytest.fixture(scope="module")
def strangers():
    return [normal(4000, seed=seed) for seed in range(100, 1100)]


def test_a_result_is_found_in_any_layout_and_with_rounding(strangers):
    result = normal(6, 50, 40)
    rounded = -result.transpose(2, 0, 1) * (1 + 1e-6 * normal(40, 6, 50, seed=1))
    found = pool_of(result, *strangers).find(largest_magnitudes(rounded))
    assert (found.share, found.steps) == (1, (0,))


def test_among_half_a_million_numbers_a_stranger_is_not_found(strangers):
    pool = pool_of(*strangers)
    shares = [pool.find(largest_magnitudes(normal(4000, seed=seed))).share for seed in range(20)]
    assert max(shares) < 0.3


def test_a_fused_result_and_its_parts_find_each_other():
    parts = [normal(30, 100, seed=seed) for seed in range(3)]
    fused = np.concatenate(parts, axis=1)
    assert sorted(pool_of(*parts).find(largest_magnitudes(fused)).steps) == [0, 1, 2]
    assert all(pool_of(fused).find(largest_magnitudes(part)).share == 1 for part in parts)


def test_a_batch_is_found_in_a_loop_over_its_items():
    batch = normal(32, 2000)
    sample = largest_magnitudes(batch)
    assert pool_of(*batch).find(sample).share < 0.5
    assert pool_of(*batch, loops=[list(range(32))]).find(sample).share == 1


def test_saturated_numbers_vouch_for_nothing():
    one, other = (np.tanh(20 * normal(100_000, seed=seed).astype(float)) for seed in range(2))
    assert pool_of(one).find(largest_magnitudes(other)) is None


def test_a_sample_is_small_and_leaves_out_a_masks_fill():
    values = normal(1_000_000)
    values[::3] = -1e9
    sample = largest_magnitudes(values)
    assert len(sample) == KEPT
    assert sample[-1] == np.abs(values[values > -1e9]).max()
