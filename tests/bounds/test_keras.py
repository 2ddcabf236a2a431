"""The keras extra."""

import pytest

from pytest_parity import Parity, load, transfer
from pytest_parity.cli import main
from tests.bounds.ported import EPSILON, WRONG_EPSILON, X, assert_told_apart, gradients, original
from tests.localize.ports import bisect, scaled

pytestmark = pytest.mark.slow


def port(epsilon=EPSILON, source=None, dtype="float32"):
    import keras
    from keras import layers

    first, last = (layers.Dense(width, dtype=dtype) for width in (12, 4))
    norm = layers.LayerNormalization(epsilon=epsilon, dtype=dtype)
    model = keras.Sequential([keras.Input((5, 8)), first, norm, last])
    transfer(source or original(), model)
    return model


def test_a_port_passes_and_a_fault_is_placed():
    assert_told_apart(port(), port(WRONG_EPSILON))


def test_bfloat16():
    assert (check := bisect(original(), port(dtype="bfloat16"), X)), check
    assert not bisect(original(), port(source=scaled(original(), "2", 1.2), dtype="bfloat16"), X)


def test_gradients():
    """Of a dense layer alone: Keras 3.0 takes a layer norm's wrongly, and the check says so."""
    import keras

    reference, dense = original()[:1], keras.Sequential([keras.Input((5, 8)), port().layers[0]])
    assert (check := gradients(reference, dense)), check
    assert not gradients(scaled(reference, "0"), dense)


def test_a_saved_model_loads_and_is_compared_as_a_file(tmp_path):
    same, other = str(tmp_path / "same.keras"), str(tmp_path / "other.keras")
    port().save(same)
    port(source=scaled(original(), "2")).save(other)
    assert Parity().stage("y", original(), load(f"keras:{same}"), inputs=X)
    assert Parity().weights(original(), same)
    assert (main(["diff", same, same]), main(["diff", same, other])) == (0, 1)
