"""The verdict on one pair of tensors, under an exact limit and a measured one that is known."""

import math

import numpy as np
import pytest

from pytest_parity.checks.judging.rows import Leaf, judge_leaf
from pytest_parity.core.relative_error import RelativeError
from pytest_parity.core.tensors import Tensor
from pytest_parity.core.tolerances import METRICS, Tolerance
from pytest_parity.limits.ladder import Limit
from pytest_parity.limits.measured import Measured
from pytest_parity.results import Element

ONES = np.ones((4, 16), np.float32)


def judged(cand, measured=None, metric="max", ref=ONES, **how):
    leaf = Leaf("y", Tensor.of(ref), Tensor.of(cand))
    measure = measured and (lambda *_: measured)
    return judge_leaf(leaf, Tolerance(metric=metric), measure=measure, **how).row


def with_one(value):
    cand = ONES.copy()
    cand[1, 2] = value
    return cand


@pytest.mark.parametrize("metric", METRICS)
def test_exact_means_equal_under_every_metric(metric):
    assert judged(ONES.copy(), metric=metric, exact=True).ok
    for cand in (with_one(1 + 2e-7), ONES * 2):  # the second has no cosine and no KL
        row = judged(cand, metric=metric, exact=True)
        assert not row.ok and row.used == math.inf


def test_exact_means_one_dtype_too():
    assert judged(ONES.astype(float)).ok
    assert judged(ONES.astype(float), exact=True).cause == "dtype"


@pytest.mark.parametrize("measure", range(3))
def test_each_measure_alone_can_fail(measure):
    """One element of 64 is off by 1: an eighth in all, a quarter in its row, a half by itself."""
    for share in (0.99, 1.01):
        limit = [9.0] * 3
        limit[measure] = (1 / 8, 1 / 4, 1 / 2)[measure] / share
        row = judged(with_one(2), Measured(Limit(RelativeError(*limit), "")))
        assert (row.ok, row.over) == (share < 1, share > 1 and measure == 2)
        assert (row.used, row.allowed.atol) == pytest.approx((share, 1 / share))


def test_the_error_is_relative_to_the_reference():
    limit = Measured(Limit(RelativeError.even(0.95), ""))
    assert not judged(ONES * 10, limit).ok and judged(ONES, limit, ref=ONES * 10).ok


def test_a_measured_limit_carries_over_to_another_metric():
    limit = Measured(Limit(RelativeError(9, 1e-3, 9), ""))
    assert judged(ONES + 1e-3, limit, "mean").used == pytest.approx(0.5, rel=1e-3)
    assert not judged(ONES + 3e-3, limit, "mean").ok


def test_an_error_that_only_a_rerun_showed_fails():
    row = judged(with_one(1.001), Measured(Limit(RelativeError.even(1), ""), "precision", hidden=3))
    assert (row.ok, row.used, row.cause, row.passing_atol) == (False, 3, "precision", None)


def test_no_measured_limit_excuses_what_is_not_finite():
    loose = Measured(Limit(RelativeError.even(1e9), ""))
    for ref, cand, side in (
        (ONES, with_one(np.nan), "candidate"),
        (with_one(np.nan), ONES, "reference"),
    ):
        row = judged(cand, loose, ref=ref)
        assert not row.ok and row.detail.startswith(f"the {side} has 1 NaN. ")
    assert not judged(ONES * -3e38, loose, ref=ONES * 3e38).ok  # float32 cannot hold the difference


def test_equal_tensors_are_not_measured():
    assert (
        judged(ONES.copy(), Measured(Limit(RelativeError.even(1), ""), hidden=3)).allowed.source
        == "exact"
    )


def test_the_worst_element_shows_both_values():
    (worst,) = judged(with_one(3)).worst
    assert worst == Element((1, 2), 1, 3)
