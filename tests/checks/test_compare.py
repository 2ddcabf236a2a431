"""`compare`: the ways in which a comparison passes or fails when it should not."""

import numpy as np
import pytest
import torch

from pytest_parity import Parity, ParityError, UsageError

X = np.random.default_rng(0).normal(size=(4, 50, 32)).astype(np.float32)
ROUNDED = X * np.float32(1 + 2e-7)
METRICS = ["max", "mean", "cosine", "kl"]


def compare(ref, cand, **how):
    return Parity().compare("x", ref, cand, **how)


def with_one(value, base=X):
    changed = base.copy()
    changed[1, 2, 3] = value
    return changed


class TestNoFalsePass:
    @pytest.mark.parametrize("metric", METRICS)
    @pytest.mark.parametrize("atol", [None, 1e9])
    @pytest.mark.parametrize(
        ("ours", "theirs"),
        [(1, np.nan), (np.nan, 1), (np.nan, np.nan), (np.inf, 1), (1, np.inf), (np.inf, -np.inf)],
    )
    def test_non_finite_values(self, metric, atol, ours, theirs):
        check = compare(with_one(ours), with_one(theirs), metric=metric, atol=atol)
        assert not check and check.findings[0].cause == "non-finite"
        assert check.rows[0].worst[0].index == (1, 2, 3)

    def test_an_infinite_reference_allows_nothing_else_under_rtol(self):
        assert not compare(np.inf, 1e300, rtol=1)

    @pytest.mark.parametrize("shapes", [((5, 1), (5,)), ((), (1,)), ((1, 4), (3, 4))])
    def test_shapes_never_broadcast(self, shapes):
        assert compare(*map(np.ones, shapes), atol=1).findings[0].cause == "shape"

    def test_one_wrong_element_among_many(self):
        assert compare(X, with_one(X[1, 2, 3] + 1e-3)).rows[0].over == 1

    @pytest.mark.parametrize("metric", METRICS)
    def test_the_same_values_in_another_order(self, metric):
        assert not compare(X, X[..., ::-1], metric=metric)

    def test_the_last_of_many_tensors(self):
        assert not compare([X] * 9, [X] * 8 + [-X])
        assert not compare([X] * 9, [X] * 8)

    @pytest.mark.parametrize("cand", [np.ones(3, int), np.ones(3, bool), np.ones(3, complex)])
    def test_a_float_against_another_kind(self, cand):
        assert compare(np.ones(3), cand, atol=1).findings[0].cause == "dtype"

    def test_other_kinds_against_each_other(self):
        assert compare(np.ones(3, int), np.ones(3, bool)).findings[0].cause == "dtype"
        assert compare(np.array(["a"]), np.array([b"a"])).findings[0].cause == "dtype"

    @pytest.mark.parametrize("scale", [1e-6, 1e-25, 1e25])
    def test_the_derived_tolerance_follows_the_scale(self, scale):
        assert compare(X * scale, ROUNDED * scale)
        assert not compare(X * scale, X * scale * 1.001)

    def test_a_tolerance_for_the_logits_does_not_blur_the_ids(self):
        assert not compare((X, [7]), (X, [8]), atol=2)
        assert compare([7], [8], atol=2)

    def test_a_count_held_as_a_float_is_not_given_float32s_slack(self):
        assert not compare(100_000.0, 100_001.0)

    def test_a_float64_is_not_given_it_because_the_other_side_fits_float32(self):
        assert not compare(0.5, 0.5 + 1e-7) and not compare(0.5 + 1e-7, 0.5)

    def test_the_wider_side_is_not_rounded_to_the_other(self):
        wide = X.astype(float) * (1 + 1e-12)
        assert not compare(X, wide, atol=0) and not compare(wide, X, atol=0)

    def test_an_empty_item_of_a_list_matches_only_an_empty_one(self):
        assert compare([X, np.ones(0)], [X, np.ones(0)])
        assert not compare([X, np.ones(0)], [X, np.ones(2)])

    @pytest.mark.parametrize("metric", ["max", "mean", "kl"])
    @pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo("f4").min, -np.inf])
    def test_masked_logits_set_no_scale(self, metric, fill):
        def logits(x):
            return np.where(np.arange(32) < 8, x, fill).astype(x.dtype)

        def agree(gain):
            def cand(x):
                return logits(x * np.float32(gain))

            derived = compare(logits(X), cand(X), metric=metric)
            return derived.ok, Parity().stage("x", logits, cand, inputs=X, metric=metric).ok

        assert agree(1 + 1e-7) == (True, True)
        assert agree(1.01) == (False, False)

    def test_an_additive_mask_sets_no_scale(self):
        assert not compare(np.float32([0, 0, -1e9]), np.float32([0, 5, -1e9]))

    def test_a_value_against_itself_is_noted(self):
        assert compare(X, X).notes == ("both sides are the very same object",)
        assert compare({"a": X}, {"a": X}).notes == ("both sides are the very same object at a",)
        assert compare(3, 3).notes == compare("a", "a").notes == compare(X, X.copy()).notes == ()

    def test_all_zeros_are_noted(self):
        check = compare(X * 0, X * 0)
        assert check and check.notes == ("both sides are all zeros",)


class TestNoFalseAlarm:
    def test_a_few_huge_activations(self):
        assert compare(with_one(3000), with_one(3000.001, ROUNDED))
        assert not compare(with_one(3000), with_one(3000, X + 1e-3))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
    def test_two_widths_are_compared_by_value_and_noted(self, dtype):
        ref = torch.tensor(X)
        check = compare(ref, (ref.double() * (1 + 1e-7)).to(dtype))
        assert check and "by value" in check.notes[0]
        assert compare(ref.to(dtype), ref) and not compare(ref, (ref * 1.1).to(dtype))

    @pytest.mark.parametrize("metric", METRICS)
    def test_rounding_zeros_and_infinities(self, metric):
        assert compare(X, ROUNDED, metric=metric)
        assert compare(X.astype(float), X.astype(float) * (1 + 1e-15), metric=metric)
        assert compare(X * 0, X * 0, metric=metric)
        assert compare(with_one(-np.inf), with_one(-np.inf, ROUNDED), metric=metric)

    def test_scalars_and_odd_memory(self):
        assert compare(3, torch.tensor(3)) and compare(np.int8(3), 3) and compare(True, np.True_)
        assert compare(X[::-1, ::2].T, X[::-1, ::2].T.copy())
        assert compare(X.astype(">f4"), ROUNDED)
        assert compare(torch.ones(1).expand(5), np.broadcast_to(np.float32(1), 5))

    def test_large_values_beside_zeros_are_not_a_mask(self):
        assert compare(np.float32([0, 1e5, 2e5]), np.float32([0.01, 1e5, 2e5]))

    def test_complex_numbers(self):
        assert compare(X * 1j, ROUNDED * 1j) and not compare(X * 1j, X * -1j)

    def test_a_loss_that_went_through_item(self):
        loss = torch.tensor(0.7)
        assert compare(loss.item(), loss.nextafter(loss + 1).item())
        assert not compare(0.7, 0.7000001)


@pytest.mark.parametrize(
    ("dtype", "rtol"),
    [("float64", 2**-36), ("float32", 2**-16), ("float16", 2**-9), ("bfloat16", 2**-6)],
)
def test_the_derived_tolerance_is_the_documented_one(dtype, rtol):
    ref = torch.tensor([0, 0, 0, 0, 1, -4, 64], dtype=getattr(torch, dtype))
    allowed = compare(ref, ref).rows[0].allowed
    assert (allowed.source, allowed.atol, allowed.rtol) == ("derived", 4 * rtol, rtol)


def test_the_tolerance_that_is_not_given_is_zero():
    assert not compare(1e6, 1e6 + 0.01, atol=1e-3)
    assert not compare(1e-12, 2e-12, rtol=0.5)
    assert not compare(X, ROUNDED, atol=0) and not compare(X, ROUNDED, rtol=0)
    assert compare(2.0, 1.0, rtol=0.5) and not compare(1.0, 2.0, rtol=0.5)
    assert compare(2, 1, rtol=0.5) and not compare(1, 2, rtol=0.5)


@pytest.mark.parametrize(
    ("metric", "figure"), [("max", 2), ("mean", 0.5), ("cosine", 0.5), ("kl", 0.43378)]
)
def test_the_chosen_metric_decides(metric, figure):
    ref, cand = np.float32([[1, 1], [1, 1]]), np.float32([[1, 1], [1, -1]])
    assert compare(ref, cand, metric=metric, atol=figure * 1.001)
    check = compare(ref, cand, metric=metric, atol=figure * 0.999)
    assert not check and check.rows[0].passing_atol == pytest.approx(figure, rel=1e-4)


@pytest.mark.parametrize(
    ("metric", "limit"), [("mean", 2**-13), ("kl", 2**-27), ("cosine", 2**-33)]
)
def test_a_derived_tolerance_in_each_metric(metric, limit):
    ref = np.float32([4, -4])
    assert compare(ref, ref, metric=metric).rows[0].allowed.atol == limit


def test_cosine_ignores_scale_and_kl_an_offset():
    assert compare(X, X * 4, metric="cosine", atol=1e-12)
    assert compare(X, X + 5, metric="kl", atol=1e-9)
    assert not compare(X, X * 0, metric="cosine", atol=0.5)
    assert not compare(X * 0, X, metric="cosine", atol=0.5)
    assert not compare(X, -X, metric="cosine", atol=1.5)


def test_integers_are_exact_under_any_metric_unless_a_tolerance_is_given():
    assert not compare([2, 4], [4, 8], metric="cosine")
    assert compare(np.uint8([0, 9]), np.uint8([1, 9]), metric="mean", atol=0.5)


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ({"atol": -1e-3}, "atol=-0.001 is not a tolerance"),
        ({"rtol": np.nan}, "rtol=nan is not a tolerance"),
        ({"atol": np.inf}, "give a finite number"),
        ({"atol": "1e-3"}, "is not a tolerance"),
        ({"atol": True}, "is not a tolerance"),
        ({"metric": "cosin"}, "did you mean 'cosine'"),
        ({"metric": "mean", "rtol": 0.1}, "leave out rtol"),
        ({"metric": "kl", "mask": np.ones(X.shape)}, "softmax over the last axis"),
        ({"ignore": 1.5}, "names no path"),
    ],
)
def test_bad_options(how, said):
    with pytest.raises(UsageError, match=said):
        compare(X, X, **how)


def test_kl_of_a_single_logit_is_refused():
    with pytest.raises(UsageError, match="two or more entries"):
        compare(X[..., :1], -X[..., :1], metric="kl")


class TestContextManager:
    def leave(self, *pairs, error=None):
        with Parity() as parity:
            for number, pair in enumerate(pairs):
                parity.compare(f"pair {number}", *pair)
            if error:
                raise error
        return parity

    def test_agreement(self):
        assert len(self.leave((1, 1), (2, 2)).checks) == 2

    def test_every_check_runs_and_the_first_divergence_leads(self):
        with pytest.raises(ParityError, match="'pair 1' is the first of 2 diverging"):
            self.leave((1, 1), (1, 2), (1, 3), (1, 1))

    def test_no_check(self):
        with pytest.raises(ParityError, match="nothing was compared"):
            self.leave()

    def test_a_later_exception_hides_no_divergence_and_is_not_hidden(self):
        with pytest.raises(ParityError):
            self.leave((1, 2), error=KeyError())
        with pytest.raises(KeyError):
            self.leave((1, 1), error=KeyError())
