"""A Flax port on JAX's default device, which takes products in TF32 if it is a recent GPU."""

import pytest

from pytest_parity import transfer
from tests.bounds.ported import EPSILON, WRONG_EPSILON, assert_told_apart, gradients, original
from tests.bounds.test_jax import in_nnx
from tests.devices.accelerators import jax_platform

pytestmark = pytest.mark.slow


def port(epsilon):
    transfer(original(), model := in_nnx(epsilon, "float32"))
    assert {each.platform for each in model.layers[0].kernel[...].devices()} == {jax_platform()}
    return model


@pytest.mark.parametrize("precision", [None, "highest"])
def test_a_port_passes_and_a_faint_fault_is_placed(precision):
    import jax

    with jax.default_matmul_precision(precision):
        assert_told_apart(port(EPSILON), port(WRONG_EPSILON))


def test_gradients():
    assert (check := gradients(original(), port(EPSILON))), str(check)
    assert not gradients(original(), port(0.1))
