"""Values that are too small or too large for float16 are a fault, and no kind of rounding noise."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pytest_parity import Parity, load
from pytest_parity.core.tensors import FLOAT16_DIGITS, Tensor


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def with_tiny_weights():
    tiny = nn.Linear(32, 32, bias=False)
    tiny.weight.data *= 1e-7
    return nn.Sequential(Scale(100), tiny, Scale(1e4), Scale(1e3), nn.Linear(32, 32))


def with_tiny_activations():
    down, up = [Scale(1e-4), Scale(1e-4)], [Scale(1e4), Scale(1e4)]
    return nn.Sequential(*down, nn.Linear(32, 32, bias=False), *up, nn.Linear(32, 32))


class Reciprocal(nn.Module):
    def forward(self, x):
        return 1 / (1 + x.abs())


def with_a_hidden_overflow():
    """The infinities turn into zeros."""
    up, back = [Scale(1e4), Scale(1e4)], [Reciprocal(), Scale(1e4), Scale(1e3)]
    return nn.Sequential(nn.Linear(32, 32), nn.Sigmoid(), *up, *back, nn.Linear(32, 32))


def built(build):
    torch.manual_seed(0)
    return build().eval().requires_grad_(False), torch.randn(40, 32)


MODELS = pytest.mark.parametrize(
    "build", [with_tiny_weights, with_tiny_activations, with_a_hidden_overflow]
)


@MODELS
@pytest.mark.parametrize("order", [1, -1], ids=["candidate", "reference"])
def test_a_side_that_leaves_the_range_fails(build, order):
    model, x = built(build)
    sides = (model, copy.deepcopy(model).half())[::order]
    assert Parity().stage("tiny", *sides, inputs=x.numpy()).differs
    assert Parity().bisect(*sides, inputs=x.numpy()).differs


@MODELS
def test_bfloat16_has_the_range(build):
    model, x = built(build)
    assert Parity().stage("tiny", model, copy.deepcopy(model).bfloat16(), inputs=x.numpy())


@MODELS
def test_a_dump_that_left_the_range_fails(build, tmp_path):
    model, x = built(build)
    np.save(tmp_path / "1_output.npy", copy.deepcopy(model).half()(x.half()))
    assert Parity().bisect(model, load(f"trace:{tmp_path}"), inputs=x).differs


def test_inputs_that_underflow_are_not_allowed_for():
    model, x = built(lambda: nn.Sequential(Scale(1e4), Scale(1e4), nn.Linear(32, 32)))
    port = copy.deepcopy(model).half()
    check = Parity().stage("faint", model, port, inputs=(x * 1e-8).numpy())
    assert check.differs and "inputs of the candidate lie outside" in check.rows[0].detail


@pytest.mark.parametrize("scale", [1e-9, 1e-7])
@pytest.mark.parametrize("tokens", [40, 4000])
def test_one_token_whose_embedding_underflows_is_no_sensitive_row(scale, tokens):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(64, 32), nn.LayerNorm(32, eps=1e-30), nn.Linear(32, 32))
    model[0].weight.data[0] *= scale
    ids = torch.randint(1, 64, (tokens,))
    ids[3] = 0
    check = Parity().stage("rare token", model.eval(), copy.deepcopy(model).half(), inputs=ids)
    assert check.differs and check.rows[0].cause == "precision"
    assert "the candidate lie outside the range of float16" in check.rows[0].detail


@settings(derandomize=True, max_examples=200)
@given(st.floats(2**-14, 65504, width=32), st.integers(-90, 90))
def test_digits_are_rounded_as_float16_does_at_any_magnitude(value, exponent):
    scaled = Tensor.of(np.array([np.ldexp(value, exponent)], np.float32))
    expected = np.ldexp(float(np.float16(value)), exponent)
    assert scaled.rounded(FLOAT16_DIGITS).values()[0] == expected
