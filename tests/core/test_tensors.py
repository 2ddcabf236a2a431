import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as arrays

from pytest_parity.core import fingerprints
from pytest_parity.core.fingerprints import MODULUS, fingerprint
from pytest_parity.core.tensors import Tensor, coarsest, roundoff


@given(arrays.arrays(np.float32, arrays.array_shapes(min_dims=0)))
def test_bfloat16_rounds_as_torch_does(values):
    expected = torch.tensor(values).bfloat16().float().numpy()
    np.testing.assert_array_equal(Tensor.of(values, "bfloat16").values(), expected)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_a_perturbation_is_one_ulp_either_way_and_spares_special_values(dtype):
    ulp = torch.finfo(getattr(torch, dtype)).eps
    values = Tensor.of([0, np.inf, -np.inf, *[1.5] * 40], dtype).perturbed(0).values()
    assert values[:3].tolist() == [0, np.inf, -np.inf]
    assert set(values[3:].tolist()) == {1.5 - ulp, 1.5 + ulp}


def test_a_perturbation_moves_one_and_leaves_infinity_whatever_the_draw():
    values = Tensor.of([[1.0, 0.0, np.inf]] * 40, "float32").perturbed(0).values()
    assert (values[:, 0] != 1).all() and (values[:, 1:] == [0, np.inf]).all()


def test_a_perturbation_leaves_complex_numbers():
    values = Tensor.of([1 + 2j] * 4, "complex64")
    assert values.perturbed(0) is values


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "bfloat16", "complex128", "complex64"]
)
def test_the_roundoff_is_half_of_the_epsilon(dtype):
    assert roundoff(dtype) == torch.finfo(getattr(torch, dtype)).eps / 2


def test_a_numpy_bfloat16_array_keeps_its_dtype_unless_another_is_asked_for():
    values = np.array([1.5, -3], ml_dtypes.bfloat16)
    assert Tensor.of(values).dtype == "bfloat16"
    wide = Tensor.of(values, "float64")
    assert (wide.dtype, wide.data.tolist()) == ("float64", [1.5, -3])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_flattening_keeps_the_order_of_elements_whatever_the_strides(order):
    values = np.arange(3 * 301 * 211).reshape(3, 301, 211).transpose(order)
    np.testing.assert_array_equal(Tensor.of(values).flattened().data, values.ravel())


def test_a_perturbation_neither_overflows_nor_touches_integers():
    assert np.isfinite(Tensor.of([65504] * 40, "float16").perturbed(0).values()).all()
    assert Tensor.of([7] * 40).perturbed(0).values().tolist() == [7] * 40


def test_bfloat16_rounds_a_tie_to_even():
    assert Tensor.of([1 + 2**-8, 1 + 3 * 2**-8], "bfloat16").values().tolist() == [1, 1 + 2**-6]


def test_the_coarsest_dtype():
    assert coarsest("float64", None, "float32") == "float32"
    assert coarsest("float16", "bfloat16", "int8") == "bfloat16"
    assert coarsest(None) == "float64"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fingerprint_survives_transposing_and_adds_up(dtype):
    weight = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
    whole, turned, top, rest = (
        fingerprint(Tensor.of(each), dtype) for each in (weight, weight.T, weight[:2], weight[2:])
    )
    assert whole == turned == (top + rest) % MODULUS != top


def test_a_fingerprint_keeps_its_value_since_recordings_hold_it():
    weight = Tensor.of([1.0, -2.5, 0.1])
    assert fingerprint(weight, "float32") == (0x3F800000 + 0xC0200000 + 0x3DCCCCCD) % MODULUS
    for dtype, tenth in (("bfloat16", 0x3DCD0000), ("float16", 0x3DCCC000)):
        mixed = [(bits >> 13) * 2654435761 % MODULUS for bits in (0x3F800000, 0xC0200000, tenth)]
        assert fingerprint(weight, dtype) == sum(x ^ x >> 15 for x in mixed) % MODULUS


def test_a_fingerprint_takes_in_every_span(monkeypatch):
    monkeypatch.setattr(fingerprints, "BLOCK", 4)
    assert fingerprint(Tensor.of(np.ones(11)), "float32") == 11 * 0x3F800000 % MODULUS
