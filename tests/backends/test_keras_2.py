"""TensorFlow up to 2.15 brings Keras 2. `make bounds` has it, and elsewhere it is imitated."""

import subprocess
import sys

import pytest

SCRIPT = """
import keras, numpy as np, tensorflow as tf
from pytest_parity import Parity

if not keras.__version__.startswith("2."):
    del keras.Layer, keras.Variable, keras.ops, keras.backend.standardize_dtype

class Scale(tf.Module):
    def __init__(self, gain):
        self.gain = tf.Variable(gain, name="gain")

    def __call__(self, x):
        return x * self.gain

x, parity = np.linspace(1, 2, 6, dtype="float32"), Parity()
assert parity.compare("arrays", x, x)
assert parity.stage("tensors", np.tanh, tf.tanh, inputs=x)
assert parity.bisect(Scale(2.0), Scale(2.0), inputs=x)
assert not parity.compare("variable", x, tf.Variable(x + 1))
assert not parity.weights(Scale(2.0), Scale(2.1))
check = parity.bisect(Scale(2.0), Scale(2.1), inputs=x)
assert not check and check.rows[0].max > 0.1, str(check)
"""


@pytest.mark.slow
def test_arrays_tensors_and_modules_need_none_of_the_names_that_keras_2_lacks():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
