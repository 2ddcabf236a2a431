"""The jax extra."""

import pytest

from pytest_parity import transfer
from tests.bounds.ported import EPSILON, WRONG_EPSILON, X, assert_told_apart, gradients, original
from tests.localize.ports import bisect

pytestmark = pytest.mark.slow


def in_nnx(epsilon, dtype):
    from flax import nnx

    how = {"rngs": nnx.Rngs(0), "param_dtype": dtype}
    norm = nnx.LayerNorm(12, epsilon=epsilon, **how)
    return nnx.Sequential(nnx.Linear(8, 12, **how), norm, nnx.Linear(12, 4, **how))


def in_linen(epsilon, dtype):
    import jax
    from flax import linen

    first, last = (linen.Dense(width, param_dtype=dtype) for width in (12, 4))
    model = linen.Sequential([first, linen.LayerNorm(epsilon, param_dtype=dtype), last])
    return model.bind(model.init(jax.random.key(0), X), rngs={"dropout": jax.random.key(1)})


@pytest.fixture(params=[in_nnx, in_linen])
def port(request):
    def build(epsilon=EPSILON, dtype="float32"):
        transfer(original(), model := request.param(epsilon, dtype))
        return model

    return build


def test_a_port_passes_and_a_fault_is_placed(port):
    assert_told_apart(port(), port(WRONG_EPSILON))


def test_bfloat16_hides_no_fault(port):
    assert (check := bisect(original(), port(dtype="bfloat16"), X)) and not check.caveats, check
    assert not bisect(original(), port(WRONG_EPSILON, "bfloat16"), X)


def test_gradients(port):
    assert (check := gradients(original(), port())), check
    assert not gradients(original(), port(WRONG_EPSILON))


def test_a_flax_reference_is_differentiated_for_its_padding(port):
    check = bisect(port(), original(), X, mask=X[..., 0] > 0)
    assert check and not check.notes, check
