"""Causes inside a Keras port of a torch model: its layers are called again with other settings."""

import numpy as np
import pytest
import torch
from torch import nn

from pytest_parity import Parity, transfer

pytestmark = pytest.mark.slow
IMAGES = np.random.default_rng(0).normal(size=(2, 3, 16, 16)).astype(np.float32)


def port(original, *, epsilon=1e-5, activation="gelu", same=False):
    import keras
    from keras import layers

    window = [layers.Conv2D(8, 3, 2, "same", name="conv")]
    if not same:
        window = [layers.ZeroPadding2D(1), layers.Conv2D(8, 3, 2, name="conv")]
    rest = [layers.BatchNormalization(epsilon=epsilon), layers.Activation(activation)]
    model = keras.Sequential(
        [keras.Input((16, 16, 3)), *window, *rest, layers.Conv2D(8, 1, name="mix")]
    )
    transfer(original, model)
    return model


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epsilon": 1e-3}, "norm-epsilon"),
        ({"activation": "silu"}, "activation"),
        ({"same": True}, "shift"),
        ({}, "weight-transposed"),
    ],
)
def test_a_fault_is_confirmed_and_the_model_left_alone(options, cause):
    from keras import ops

    torch.manual_seed(0)
    original = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.GELU(), nn.Conv2d(8, 8, 1)
    ).eval()
    model = port(original, **options)
    if not options:
        kernel = model.get_layer("mix").kernel
        kernel.assign(kernel.numpy().swapaxes(2, 3))

    def call(model, images):
        return ops.transpose(model(ops.transpose(images, (0, 2, 3, 1))), (0, 3, 1, 2))

    before = call(model, IMAGES).numpy()
    (found,) = Parity().bisect(original, model, inputs=IMAGES, cand_call=call).findings
    assert (found.cause, found.confirmed) == (cause, True), found
    assert np.array_equal(call(model, IMAGES).numpy(), before)
