import math

import numpy as np
import pytest

from pytest_parity.numerics.spread import Spread, allowance, spread
from pytest_parity.numerics.tensors import Tensor


def between(ref, cand, live=None):
    return spread(Tensor.of(ref), Tensor.of(cand), live).parts


@pytest.mark.parametrize(
    ("dtype", "unit"), [("f4", 1), ("f4", 2.0**-100), ("f4", 2.0**100), ("f8", 2.0**-900)]
)
def test_the_three_measures_at_any_scale(dtype, unit):
    ref = np.full((4, 16), 2 * unit, dtype)
    cand = ref.copy()
    cand[1, 3] = 3 * unit
    assert between(ref, cand) == pytest.approx((1 / 16, 1 / 8, 1 / 4))
    allowed = allowance(Tensor.of(ref), Tensor.of(cand), Spread.even(0.5))
    np.testing.assert_allclose(allowed, ref, rtol=1e-6)


def test_a_loud_row_does_not_hide_a_fault_in_an_ordinary_one():
    ref = np.ones((9, 16))
    ref[0] = 1000
    cand = ref.copy()
    cand[5] += 0.5
    assert between(ref, cand)[1:] == pytest.approx((0.5, 0.25))


def test_a_silent_row_is_judged_on_a_share_of_the_others_scale():
    ref = np.full((9, 16), 0.1)
    ref[0] = 0
    cand = ref + (ref == 0) * 0.001
    assert between(ref, cand)[1:] == pytest.approx((0.04, 0.04))
    assert allowance(Tensor.of(ref), Tensor.of(cand), Spread.even(1))[0, 0] == pytest.approx(0.025)


def test_short_rows_are_merged_and_long_ones_are_not():
    cand = np.ones((4, 4, 4))
    cand[0, 0] = 2
    assert between(np.ones((4, 4, 4)), cand)[1] == pytest.approx(0.5)


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo("f4").min, -np.inf])
def test_a_masks_fill_value_sets_no_scale(fill):
    ref = np.ones((2, 16), "f4")
    ref[:, 4:] = fill
    cand = ref.copy()
    cand[:, :4] = 1.5
    assert between(ref, cand)[0] == pytest.approx(0.5)


def test_a_fill_value_that_differs_counts_in_proportion():
    ref = np.float32([1] * 15 + [-1e9])
    rms = math.sqrt(15 / 16)
    expected = (15**-0.5, 15**-0.5, 1 / (1 + rms))
    assert between(ref, np.float32([1] * 15 + [0])) == pytest.approx(expected)


def test_non_finite_values_match_only_themselves():
    ref = np.array([1, np.nan, np.inf])
    assert between(ref, ref.copy()) == (0, 0, 0)
    for cand in ([1, 1, np.inf], [1, np.nan, -np.inf], [np.nan, np.nan, np.inf]):
        assert between(ref, np.array(cand)) == (math.inf,) * 3


def test_anything_against_zeros_is_all_error():
    assert between(np.zeros(20), np.full(20, 1e-12)) == (1, 1, 1)


def test_only_live_elements_count():
    ref, live = np.ones((1, 16)), np.arange(16) < 4
    ref[0, 4:] = 500
    assert between(ref, np.where(live, 1.5, np.nan)[None], live) == pytest.approx((0.5, 0.5, 0.25))


def test_arithmetic():
    low, high = Spread(1, 8, 3), Spread(2, 2, 6)
    assert ((low | high).parts, (low & high).parts) == ((2, 8, 6), (1, 2, 3))
    assert (low * 2).parts == (2, 16, 6)
    assert (low / high, high / low) == (4, 2)


def test_an_error_counts_in_either_direction():
    ref = np.ones(16)
    assert between(ref, ref - 0.5) == between(ref, ref + 0.5) == (0.5, 0.5, 0.25)


def test_large_values_that_shade_into_the_rest_are_no_fill():
    ref = np.array([5e3] * 8 + [1e4] * 8)
    assert between(ref, ref + 1)[0] == pytest.approx(4 / np.linalg.norm(ref))


def test_tiny_values_beside_a_fill_keep_their_scale():
    ref = np.array([1e-12] * 15 + [-1e9])
    cand = np.where(ref > 0, 2 * ref, ref)
    assert between(ref, cand)[2] == pytest.approx(1 / (1 + math.sqrt(15 / 16)))
