"""The verdict against `torch.testing.assert_close`, and the figures against plain formulas."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pytest_parity import Parity
from pytest_parity.core import metrics
from pytest_parity.core.metrics import difference, kl_by_row
from pytest_parity.core.tensors import Tensor

TOLERANCES = st.sampled_from([0.0, 1e-30, 1e-8, 1e-5, 2.0**-10, 0.01, 1.0, 1e20])
FLOATS = st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16])


def is_close(ref, cand, **tolerance):
    try:
        torch.testing.assert_close(cand, ref, **tolerance)
    except AssertionError:
        return False
    return True


@st.composite
def pairs(draw):
    """Any values at all, and beside them the same with a few moved by a little or a lot."""
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=3, max_side=4))
    ref = draw(arrays.arrays(np.float32, shape)).astype(np.float64)
    steps = st.sampled_from([0, 0, 0, 1e-45, -1e-7, 1e-5, 2.0**-10, -0.01, 1, math.inf])
    scale, offset = (draw(arrays.arrays(np.float64, shape, elements=steps)) for _ in range(2))
    with np.errstate(all="ignore"):
        cand = np.where(scale == 0, ref, ref * (1 + scale)) + offset
    dtype = draw(FLOATS)
    return torch.tensor(ref).to(dtype), torch.tensor(cand).to(dtype)


@settings(max_examples=250)
@given(pairs(), TOLERANCES, TOLERANCES)
def test_floats_get_the_verdict_of_assert_close(pair, atol, rtol):
    ref, cand = (each.double() for each in pair)  # torch rounds the limit to a narrower dtype
    check = Parity().compare("x", *pair, atol=atol, rtol=rtol)
    assert check.ok == is_close(ref, cand, atol=atol, rtol=rtol)
    assert check.rows[0].over == (~torch.isclose(cand, ref, atol=atol, rtol=rtol)).sum()


@given(st.data(), st.sampled_from(["int8", "uint8", "int32", "int64", "bool"]))
def test_integers_get_the_verdict_of_assert_close(data, dtype):
    ref = data.draw(arrays.arrays(dtype, 3))
    cand = ref ^ data.draw(arrays.arrays(dtype, 3, elements=st.booleans()))
    assert Parity().compare("x", ref, cand).ok == is_close(ref, cand)


@given(arrays.arrays(np.complex128, (2, 3), elements=st.complex_numbers(max_magnitude=9)))
def test_complex_numbers_get_the_verdict_of_assert_close(both):
    tolerance = {"atol": 0.5, "rtol": 0.25}
    assert Parity().compare("x", *both, **tolerance).ok == is_close(*both, **tolerance)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(metrics, "BLOCK", 64)
    monkeypatch.setattr(metrics, "SPAN", 500)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("shape", [(2500,), (30, 70), (3, 2, 1100), (4, 9, 11, 7)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize(("atol", "rtol"), [(0, 0), (0.02, 0), (0, 0.02), (0.01, 0.01), (1, 1)])
def test_blocks_add_up_to_the_whole(shape, dtype, atol, rtol):
    rng = np.random.default_rng(0)
    ref = Tensor.of(rng.normal(size=shape), dtype)
    cand = Tensor.of(ref.values() + rng.normal(size=shape) * 0.01, dtype)
    cand = Tensor(np.asfortranarray(cand.data), dtype)
    r, c = (each.values().astype(np.float64).ravel() for each in (ref, cand))
    size, allowed = abs(c - r), atol + rtol * abs(r)

    found = difference(ref, cand, atol, rtol)
    assert found.over == (size > allowed).sum()
    assert (found.max, found.mean) == pytest.approx((size.max(), size.mean()), rel=1e-5)
    assert found.cosine == pytest.approx(1 - r @ c / math.sqrt((r @ r) * (c @ c)), rel=1e-4)
    assert found.used == (pytest.approx((size / allowed).max()) if allowed.all() else math.inf)
    excess = size - rtol * abs(r)
    expected = sorted(excess[size > allowed], reverse=True)[:3]
    assert [excess[index] for _, index in found.worst] == expected
    assert not difference(ref, cand, max(atol, found.passing_atol) * (1 + 1e-12), rtol).over


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("index", [0, 63, 64, 499, 500, 1099, 1100, 6599])
@pytest.mark.parametrize("value", [1.5, np.nan, np.inf])
def test_one_bad_element_is_found_at_every_edge_of_a_block(index, value):
    ref = np.ones((3, 2, 1100), np.float32)
    cand = ref.copy()
    cand.flat[index] = value
    (row,) = Parity().compare("x", ref, cand).rows
    assert (row.ok, row.over) == (False, 1)
    assert row.worst[0].index == np.unravel_index(index, ref.shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "tolerance", [{"atol": 0.5}, {"rtol": 0.25}, {"atol": 0.25, "rtol": 0.125}]
)
def test_the_limit_itself_passes_and_the_next_number_does_not(dtype, tolerance):
    ref, limit = np.array([2], dtype), np.array([2.5], dtype)
    assert Parity().compare("x", ref, limit, **tolerance)
    assert not Parity().compare("x", ref, np.nextafter(limit, dtype(3)), **tolerance)


def test_float32_does_not_round_a_difference_into_its_limit():
    ref, cand = np.float32([-1e-9, 1]), np.float32([1, 1])
    assert not Parity().compare("x", ref, cand, atol=1)


def test_a_zero_allows_nothing_under_rtol_alone():
    ref = np.float32([1, 0, 0])
    assert Parity().compare("x", ref, np.float32([1.001, 0, 0]), rtol=0.01)
    assert not Parity().compare("x", ref, np.float32([1.001, 0, 1e-44]), rtol=0.01)
    assert not Parity().compare("x", ref, np.float32([1.1, 0, 0]), rtol=0.01)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_large_integers_that_float64_cannot_tell_apart(dtype):
    assert not Parity().compare("x", np.array([2**62], dtype), np.array([2**62 + 1], dtype))


def test_integers_that_wrap_to_the_same_bits():
    assert not Parity().compare("x", np.int64([-1]), np.uint64([2**64 - 1]))
    assert not Parity().compare("x", np.uint64([2**64 - 1]), np.int64([-1]))


def test_a_transposed_pair_is_not_copied_whole(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    ref = np.arange(1 << 23, dtype=np.float32).reshape(2048, -1).T
    cand = np.ascontiguousarray(ref)
    cand[4000, 2000] = 0
    tracemalloc.start()
    assert Parity().compare("x", ref, cand, atol=1e7)
    found = difference(Tensor.of(ref), Tensor.of(cand), 0, 0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [index for _, index in found.worst] == [4000 * 2048 + 2000]
    assert peak < ref.nbytes / 3


def test_kl_is_that_of_torch():
    ref, cand = torch.randn(2, 3, 5, 40, generator=torch.Generator().manual_seed(0)).double()
    p, q = ref.log_softmax(-1), cand.log_softmax(-1)
    expected = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1)
    np.testing.assert_allclose(kl_by_row(ref.numpy(), cand.numpy()), expected, rtol=1e-10)


def test_kl_keeps_its_digits_near_zero_and_knows_masked_logits():
    assert kl_by_row(np.zeros(2), np.array([1e-9, -1e-9])) == pytest.approx(5e-19, 1e-5, 0)
    assert kl_by_row(np.array([0, -np.inf]), np.zeros(2)) == pytest.approx(math.log(2))
    assert kl_by_row(np.array([1e4, -1e9]), np.full(2, 1e4)) == pytest.approx(math.log(2))
    assert kl_by_row(np.zeros(2), np.array([0, -np.inf])) == math.inf
    assert kl_by_row(np.full(2, -np.inf), np.full(2, -np.inf)) == 0


def test_elements_near_the_limit_are_counted_with_those_plainly_over():
    ref, cand = np.float32([2, 2, 2]), np.float32([3, np.nextafter(np.float32(2.5), np.inf), 2.5])
    assert Parity().compare("x", ref, cand, atol=0.5).rows[0].over == 2


def test_only_elements_that_are_over_are_listed_as_worst():
    (row,) = (
        Parity().compare("x", np.float32([1, 1]), np.float32([1.25, 2]), atol=0.2, rtol=0.2).rows
    )
    assert [element.index for element in row.worst] == [(1,)]


def test_the_share_of_the_limit_is_known_beside_zeros():
    (row,) = Parity().compare("x", np.float32([0, 4]), np.float32([0, 5]), rtol=0.5).rows
    assert row.used == 0.5


def test_a_float_is_not_truncated_to_meet_an_integer():
    found = difference(Tensor.of([1, 2], "int64"), Tensor.of([1.5, 2.0]), 0, 0)
    assert (found.max, found.over) == (0.5, 1)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_the_cosine_does_not_depend_on_scale(scale):
    ref, cand = Tensor.of([scale, 0.0]), Tensor.of([scale, float(scale)])
    assert difference(ref, cand, 0, 0).cosine == pytest.approx(1 - math.sqrt(0.5))


def test_nans_and_infinities_are_counted_apart():
    assert metrics.count_non_finite(Tensor.of([np.nan, np.inf, -np.inf, 1])) == (1, 2)


def test_an_infinity_on_both_sides_adds_nothing_to_the_cosine():
    ref, cand = Tensor.of([1e-6, 0, -np.inf]), Tensor.of([0, 1e-6, -np.inf])
    assert difference(ref, cand, 0, 0).cosine == pytest.approx(1)
