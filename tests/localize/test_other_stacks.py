"""`bisect` with a side in Keras, or in another interpreter."""

import sys

import numpy as np
import pytest
from torch import nn

from pytest_parity import load
from tests.localize import ports
from tests.localize.ports import WIDTH, Calling, X, bisect, noise, places, scaled, seeded

pytestmark = pytest.mark.slow

IMAGES = noise(2, 3, 8, 8).numpy()


def convolutional(style="sequential", epsilon=1e-5):
    """`ports.convolutional` in Keras, which holds its channels last."""
    import keras
    from keras import layers

    source = ports.convolutional()
    stack = [layers.Permute((2, 3, 1))]
    for n, norm_epsilon in enumerate((1e-5, epsilon)):
        stack += [
            layers.Conv2D(8, 3, padding="same", name=f"conv{n}"),
            layers.BatchNormalization(epsilon=norm_epsilon, name=f"norm{n}"),
            layers.ReLU(),
        ]
    stack += [layers.MaxPool2D(), layers.Permute((3, 1, 2)), layers.Flatten()]
    stack += [layers.Dense(12, name="head")]
    x = first = keras.Input((3, 8, 8))
    if style == "sequential":
        model = keras.Sequential([first, *stack])
    else:
        for layer in stack:
            x = layer(x)
        model = keras.Model(first, x)
    arrays = [t.numpy() for t in source.state_dict().values() if t.ndim]
    model.set_weights([a.transpose(2, 3, 1, 0) if a.ndim == 4 else a.T for a in arrays])
    return model


@pytest.mark.parametrize("style", ["sequential", "functional"])
def test_a_keras_candidate(style):
    reference = ports.convolutional()
    assert (check := bisect(reference, convolutional(style), IMAGES)), check
    candidate = convolutional(style, epsilon=1e-3)
    kernel = candidate.get_layer("conv0").kernel
    kernel.assign(kernel.numpy().swapaxes(0, 1))
    check = bisect(reference, candidate, IMAGES)
    assert [(f.reference, f.candidate) for f in check.findings] == [("0", "conv0"), ("4", "norm1")]


def test_a_keras_reference():
    reference, candidate = convolutional(), ports.folded(ports.convolutional())
    assert (check := bisect(reference, candidate, IMAGES)), check
    check = bisect(reference, scaled(candidate, "2"), IMAGES)
    assert places(check) == ["2"] and not check.notes, check


def test_keras_on_both_sides_is_left_as_it_was():
    reference, candidate = convolutional(), convolutional("functional", epsilon=1e-3)

    def state():
        layers = [*reference.layers, *candidate.layers]
        weights = [*reference.get_weights(), *candidate.get_weights()]
        return [layer.call for layer in layers], [weight.tolist() for weight in weights]

    before = state()
    check = bisect(reference, convolutional("functional"), IMAGES)
    assert check and {place.error for place in check.places} == {0}, check
    assert places(bisect(reference, candidate, IMAGES)) == ["norm1"]
    assert state() == before


def test_a_keras_lstm_is_judged_whole():
    import keras

    lstm, out = seeded(nn.LSTM, WIDTH, 12, batch_first=True), seeded(nn.Linear, 12, 5)
    reference = Calling(lambda m, x: m.out(m.lstm(x)[0]), lstm=lstm, out=out)
    rnn = keras.layers.LSTM(12, return_sequences=True, name="rnn")
    candidate = keras.Sequential([keras.Input((7, WIDTH)), rnn, keras.layers.Dense(5)])
    ih, hh, first, second, *head = (t.numpy().T for t in reference.state_dict().values())
    candidate.set_weights([ih, hh, first + second, *head])
    assert (check := bisect(reference, candidate)), check
    candidate.set_weights([ih, hh, first, *head])
    assert places(bisect(reference, candidate)) == ["rnn"]


def test_a_reference_in_another_interpreter():
    reference = load("py:tests.localize.ports:reference", python=sys.executable)
    real = np.arange(7) < [[7], [4]]
    candidate = ports.candidate()
    candidate.padding = 0.0
    assert (check := bisect(reference, candidate, (X, real), mask=real)), check
    here = bisect(ports.reference(), candidate, (X, real), mask=real)
    assert (check.places, check.notes) == (here.places, ())
    check = bisect(reference, ports.faulty_candidate())
    assert [f.reference for f in check.findings] == ["layers.0.v", "layers.2.mlp.1"], check


def test_a_candidate_in_another_interpreter():
    candidate = load("py:tests.localize.ports:faulty_candidate", python=sys.executable)
    assert (check := bisect(ports.faulty_candidate(), candidate)), check
    check = bisect(ports.reference(), candidate)
    assert places(check) == ["tower.0.mix.value", "tower.2.feed"], check
    assert check.findings[1].source.startswith(ports.__file__)
