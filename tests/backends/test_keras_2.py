"""Keras 2: tf-keras here, and in `make bounds` the one that TensorFlow 2.15 brings."""

import importlib
import sys

import numpy as np
import pytest
import torch
from torch import nn

from pytest_parity import Parity, load, transfer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

X = np.random.default_rng(0).standard_normal((2, 9, 4)).astype(np.float32)


def library():
    keras = importlib.import_module("keras")
    return keras if keras.__version__.startswith("2.") else importlib.import_module("tf_keras")


def functional(epsilon=1e-5, activation="gelu"):
    keras = library()
    keras.utils.set_random_seed(0)
    layers = keras.layers
    given = keras.Input((9, 4), name="features")
    x = layers.Conv1D(8, 3, name="conv")(given)
    x = layers.BatchNormalization(epsilon=1e-5, name="batch_norm")(x)
    x = layers.LSTM(8, return_sequences=True, name="lstm")(x)
    x = x + layers.Dense(8, activation, name="inner")(
        layers.LayerNormalization(epsilon=epsilon, name="norm")(x)
    )
    return keras.Model(given, layers.Dense(3, name="head")(x))


def in_torch():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.batch_norm = nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8)
            self.lstm, self.norm = nn.LSTM(8, 8, batch_first=True), nn.LayerNorm(8)
            self.inner, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

        def forward(self, x):
            x = self.lstm(self.batch_norm(self.conv(x.transpose(1, 2))).transpose(1, 2))[0]
            return self.head(x + nn.functional.gelu(self.inner(self.norm(x))))

    torch.manual_seed(0)
    model = Model().eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def test_a_port_from_torch_is_filled_and_judged_layer_by_layer():
    reference, port = in_torch(), functional()
    transfer(reference, port)
    with Parity() as parity:
        parity.inputs(X)
        parity.weights(reference, port)
        check = parity.bisect(reference, port)
        parity.gradients(reference, port, ref_loss=squares, cand_loss=squares)
    assert {"conv", "batch_norm", "lstm", "norm", "head"} <= {p.candidate for p in check.places}


def squares(model, x):
    y = model(x)
    return (y * y)[0, 0, 0]


@pytest.mark.parametrize(
    ("change", "place", "cause"),
    [({"epsilon": 1e-3}, "norm", "norm-epsilon"), ({"activation": "relu"}, "inner", "activation")],
)
def test_a_fault_is_placed_and_named(change, place, cause):
    [finding] = Parity().bisect(functional(), functional(**change), inputs=X).findings
    assert (finding.candidate, finding.cause, finding.confirmed) == (place, cause, True)


def test_a_subclass_is_seen_inside_and_its_line_is_cited():
    keras = library()

    class Block(keras.Model):
        def __init__(self, residual):
            super().__init__()
            self.residual = residual
            self.first, self.second = (keras.layers.Dense(4, name=n) for n in ("first", "second"))

        def call(self, x):
            y = self.first(x)
            return self.second(x + y if self.residual else y - x)

    models = [Block(True), Block(False)]
    for model in models:
        model(X)
    transfer(*models)
    [finding] = Parity().bisect(*models, inputs=X).findings
    assert finding.candidate == "second"
    assert any("y - x" in line.text for line in finding.lines)


def test_a_model_in_another_interpreter_needs_no_inputs(tmp_path, monkeypatch):
    functional().save(tmp_path / "right.h5")
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", str(int(library().__name__ == "tf_keras")))
    remote = load(f"keras:{tmp_path / 'right.h5'}", python=sys.executable)
    assert all(Parity().check(remote, functional(), budget=0))
    assert Parity().check(remote, functional(1e-3))[0].findings[0].candidate == "norm"


def test_tensors_variables_and_bare_modules_are_compared():
    import tensorflow as tf

    class Scale(tf.Module):
        def __init__(self, gain):
            self.gain = tf.Variable(gain, name="gain")

        def __call__(self, x):
            return x * self.gain

    parity = Parity()
    assert parity.stage("tensors", np.tanh, tf.tanh, inputs=X)
    assert parity.bisect(Scale(2.0), Scale(2.0), inputs=X)
    assert not parity.compare("variable", X, tf.Variable(X + 1))
    assert not parity.weights(Scale(2.0), Scale(2.1))
    assert not parity.bisect(Scale(2.0), Scale(2.1), inputs=X)


def test_ids_are_made_for_an_embedding():
    keras = library()

    def model(activation=None):
        keras.utils.set_random_seed(0)
        ids = keras.Input((7,), dtype="int32", name="ids")
        embedded = keras.layers.Embedding(50, 4)(ids)
        return keras.Model(ids, keras.layers.Dense(3, activation, name="head")(embedded))

    assert all(Parity().check(model(), model(), budget=0))
    assert Parity().check(model(), model("relu"), budget=0)[0].findings[0].candidate == "head"


def test_a_subclass_is_given_the_shape_that_it_was_built_for():
    keras = library()

    class Pooled(keras.Model):
        def __init__(self):
            super().__init__()
            keras.utils.set_random_seed(0)
            self.conv = keras.layers.Conv1D(3, 2)
            self(X)

        def call(self, x):
            return self.conv(x)

    assert all(Parity().check(Pooled(), Pooled(), budget=0))
