"""The causes that two tensors alone can show."""

import numpy as np
import pytest
import torch

from pytest_parity import Parity
from tests.localize.ports import Calling, bisect, noise

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3, 10, 16)).astype(np.float32)
NOISE = RANDOM.normal(size=X.shape).astype(np.float32)
CHANNELS = RANDOM.uniform(0.5, 1.5, 16).astype(np.float32)
REAL = np.arange(10) < np.array([[10], [6], [4]])


def finding(ref, cand, **options):
    (found,) = Parity().compare("x", ref, cand, **options).findings
    return found


@pytest.mark.parametrize("options", [{}, {"atol": 1e-4}, {"mask": REAL}])
@pytest.mark.parametrize(
    ("cand", "cause", "words"),
    [
        (X / 4, "scale", "times 0.25, which is 1/sqrt(16)"),
        (X * CHANNELS, "scale", "axis 2 is off by its own factor"),
        (X - 0.5, "offset", "minus 0.5"),
        (X + CHANNELS, "offset", "axis 2 is off by its own constant"),
        (np.roll(X, 2, axis=1), "shift", "2 later along axis 1"),
        (X.transpose(1, 0, 2).reshape(X.shape), "layout", "transpose them by (1, 0, 2)"),
        (np.concatenate([X[..., 8:], X[..., :8]], -1), "layout", "the order 8:16, 0:8"),
        (np.tanh(X), "extra-op", "also applies tanh"),
        (np.exp(X) / np.exp(X).sum(-1, keepdims=True), "extra-op", "also applies a softmax"),
        (X / np.linalg.norm(X, axis=-1, keepdims=True), "extra-op", "unit length"),
        ((X - 0.5) / 0.25, "scale", "(x - 0.5) / 0.25"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_repair_confirms(cand, cause, words, options):
    found = finding(X, cand, **options)
    assert (found.cause, found.confirmed) == (cause, True)
    assert words in found.message


def test_one_wrong_element_among_ones_is_no_activation():
    ones = np.ones((4, 16), np.float32)
    spoilt = ones.copy()
    spoilt[0, 0] = 1.5  # which a hard tanh would take back to 1
    assert finding(ones, spoilt).cause == "unknown"


def test_a_coarser_grid():
    found = finding(X, X.astype(np.float16).astype(np.float32), atol=1e-6)
    assert (found.cause, found.confirmed) == ("precision", True)
    assert "float16" in found.message


def test_token_ids_that_are_one_off():
    ids = RANDOM.integers(0, 500, (2, 12))
    assert finding(ids, ids + 1).cause == "offset"
    assert finding(ids, np.roll(ids, -1, axis=1)).cause == "shift"


@pytest.mark.parametrize(
    ("cand", "options", "cause"),
    [
        (X + NOISE * np.array([0, 1, 1])[:, None, None], {"mask": REAL}, "padding"),
        (X + NOISE * (np.arange(10) >= 6)[:, None], {}, "mask"),
        (X + NOISE * np.arange(10)[:, None], {}, "rope"),
        (X * (NOISE > -1) / 0.84, {}, "training-mode"),
        (X * CHANNELS + CHANNELS[::-1], {}, "scale"),
        (X * 2 + NOISE * 1e-3, {"atol": 1e-5}, "scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_signature_is_only_likely(cand, options, cause):
    found = finding(X, cand.astype(np.float32), **options)
    assert (found.cause, found.confirmed) == (cause, False)


@pytest.mark.parametrize("shape", [(2,), (3,), (1, 16), (2, 16), (3, 10, 16), (64, 64, 8)])
def test_unrelated_values_have_no_cause(shape):
    for _ in range(10):
        ref, cand = RANDOM.normal(size=(2, *shape)).astype(np.float32)
        assert finding(ref, cand).cause == "unknown"


def test_one_wrong_element_at_an_edge_is_no_shift():
    ref = np.ones((4, 12), np.float32) * np.arange(4)[:, None]
    cand = ref.copy()
    cand[:, 0] += NOISE[0, :4, 0]
    assert not finding(ref, cand).confirmed


def test_unknown_shows_the_shape_of_the_error():
    cand = X.copy()
    cand[1, 2:6, [3, 7]] += NOISE[0, :2, :4]
    rows, positions, channels = finding(X, cand).details
    assert "only at 1 of 3" in rows
    assert "only 2 to 5 of 10" in positions
    assert "only at 3, 7 of 16" in channels


def test_stage_judges_a_repair_by_the_measured_tolerance():
    weight = RANDOM.normal(size=(16, 16)).astype(np.float32)
    check = Parity().stage("s", lambda x: x @ weight, lambda x: (x * 3) @ weight, inputs=X)
    assert (check.findings[0].cause, check.findings[0].confirmed) == ("scale", True)


def test_one_factor_on_every_token_is_not_confirmed_as_a_gain_for_each():
    def build(unbiased):
        def norm(m, h):
            return (h - h.mean(-1, True)) / (
                h.var(-1, unbiased=unbiased, keepdim=True) + 1e-5
            ).sqrt()

        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(32, 32), Calling(norm), torch.nn.Linear(32, 8))

    (finding,) = bisect(build(False), build(True), noise(3, 16, 32)).findings
    assert finding.confirmed and "has unbiased=True, and needs unbiased=False" in finding.message
