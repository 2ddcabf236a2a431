import math
import tracemalloc

import numpy as np
import pytest

from pytest_parity.core import row_errors as gaps
from pytest_parity.core.relative_error import RelativeError, count_over, relative_error
from pytest_parity.core.tensors import Tensor


def between(ref, cand, live=None):
    return relative_error(Tensor.of(ref), Tensor.of(cand), live).parts


def over(ref, cand, *levels):
    return [
        count_over(Tensor.of(ref), Tensor.of(cand), RelativeError(0, 0, level)) for level in levels
    ]


@pytest.fixture(autouse=True, params=[None, (32, 100), (5, 12)], ids=["whole", "rows", "cut rows"])
def pieces(request, monkeypatch):
    for name, size in zip(("BLOCK", "SPAN"), request.param or ()):
        monkeypatch.setattr(gaps, name, size)


@pytest.mark.parametrize(
    ("dtype", "unit"), [("f4", 1), ("f4", 2.0**-100), ("f4", 2.0**100), ("f8", 2.0**-900)]
)
def test_the_three_measures_at_any_scale(dtype, unit):
    ref = np.full((4, 16), 2 * unit, dtype)
    cand = ref.copy()
    cand[1, 3] = 3 * unit
    assert between(ref, cand) == pytest.approx((1 / 16, 1 / 8, 1 / 4))
    assert over(ref, cand, 0.24, 0.26) == [1, 0]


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
    assert over(ref, cand, 0.039, 0.041) == [16, 0]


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
    assert over(np.zeros(20), np.arange(20) * 1e-12, 1) == [19]


def test_only_live_elements_count():
    ref, live = np.ones((1, 16)), np.arange(16) < 4
    ref[0, 4:] = 500
    assert between(ref, np.where(live, 1.5, np.nan)[None], live) == pytest.approx((0.5, 0.5, 0.25))


def test_a_row_with_one_live_element_or_none():
    ref, live = np.ones((3, 16)), np.arange(16) < np.c_[[16, 1, 0]]
    cand = ref + np.c_[[0, 0.5, 9]]
    assert between(ref, cand, live) == pytest.approx((0.5 / 17**0.5, 0.5, 0.25))


def test_a_single_number():
    assert between(2.0, 3.0) == (0.5, 0.5, 0.25)


def test_an_error_too_large_to_square_stays_finite():
    assert between(np.ones(16, "f4"), np.full(16, 1e30, "f4"))[0] == pytest.approx(1e30)
    assert 1e90 < between(np.ones(16), np.full(16, 1e300))[0] < math.inf


def test_arithmetic():
    low, high = RelativeError(1, 8, 3), RelativeError(2, 2, 6)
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


def by_definition(ref, cand, live):
    """For a matrix of finite values with no fill among them."""
    size, error = abs(ref) * live, abs(cand - ref) * live
    counts = np.maximum(live.sum(axis=1, keepdims=True), 1)
    rms, row_error = (np.sqrt((x**2).sum(axis=1, keepdims=True) / counts) for x in (size, error))
    rms = np.maximum(rms, np.median(rms[rms > 0]) / 4)
    whole = np.linalg.norm(error) / np.linalg.norm(size)
    return whole, (row_error / rms).max(), (error / (size + rms)).max()


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16", "complex64"])
@pytest.mark.parametrize(("shape", "width"), [((12, 17), 17), ((2, 5, 6, 3), 18), ((3, 110), 110)])
def test_pieces_add_up_to_the_whole(dtype, shape, width):
    rng = np.random.default_rng(0)
    for _ in range(3):
        rows = rng.normal(size=shape).reshape(-1, width)
        rows[1:] *= rng.choice([0, 0.01, 1, 1, 30], (len(rows) - 1, 1))
        error = rng.normal(size=rows.shape) * rng.choice([0, 0.02, 0.1], (len(rows), 1))
        ref, cand = (Tensor.of(each.reshape(shape), dtype) for each in (rows, rows + error))
        cand = Tensor(np.asfortranarray(cand.data), dtype)
        live = rng.random(shape) < 0.7
        r, c = (each.values().astype(complex).reshape(-1, width) for each in (ref, cand))
        expected = by_definition(r, c, live.reshape(-1, width))
        assert relative_error(ref, cand, live).parts == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("value", [2, np.nan])
def test_one_bad_element_is_found_wherever_it_is(value):
    ref = np.ones((7, 16), "f4")
    for index in (0, 4, 5, 15, 16, 31, 32, 95, 96, 111):
        cand = ref.copy()
        cand.flat[index] = value
        assert between(ref, cand)[2] == (0.5 if value == 2 else math.inf)


def test_the_same_bits_in_two_dtypes_are_not_the_same_values():
    ref = Tensor.of(np.ones(16), "bfloat16")
    assert relative_error(ref, Tensor.of(ref.data)).whole > 1000


def test_shapes_never_broadcast():
    with pytest.raises(ValueError, match="shapes"):
        between(np.ones((2, 16)), np.ones(16))


@pytest.mark.parametrize("pieces", [None], indirect=True)
@pytest.mark.parametrize("shape", [(2048, 1024), (1 << 21,)])
def test_no_whole_copy_is_made(shape):
    ref, cand = np.ones(shape), np.full(shape, 1.5, "f4")
    tracemalloc.start()
    parts = between(ref, cand)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert parts == (0.5, 0.5, 0.25) and peak < ref.nbytes / 4
