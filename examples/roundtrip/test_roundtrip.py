"""Three ways to save a model, checked. Run: pytest --parity examples/roundtrip"""

import numpy as np
import pytest
import torch
from torch import nn

from pytest_parity import Parity

pytestmark = pytest.mark.slow


@pytest.mark.parity(candidate="hf:distilbert/distilgpt2")
def test_save_pretrained(parity, candidate_model):
    parity.roundtrip(
        candidate_model,
        save=lambda model, directory: model.save_pretrained(directory),
        load=type(candidate_model).from_pretrained,
        inputs={"input_ids": torch.tensor([[464, 3329, 4512, 1364]]), "use_cache": False},
    )


class Regressor(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("feature_mean", torch.zeros(8), persistent=persistent)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))

    def forward(self, x):
        return self.layers(x - self.feature_mean)


def check_state_dict(parity, persistent):
    torch.manual_seed(0)
    x = torch.randn(32, 8) + 3
    model = Regressor(persistent)
    model.feature_mean.copy_(x.mean(0))
    model(x)  # moves the running statistics off their defaults, which any reload would get right

    def save(model, directory):
        torch.save(model.state_dict(), directory / "model.pt")

    def load(directory):
        model = Regressor(persistent)
        model.load_state_dict(torch.load(directory / "model.pt"))
        return model.eval()

    return parity.roundtrip(model.eval(), save, load, inputs=x)


@pytest.mark.parity
def test_state_dict(parity):
    check_state_dict(parity, persistent=True)


@pytest.mark.parity
def test_a_buffer_that_the_state_dict_leaves_out_is_caught():
    # A Parity of its own, since the fixture would fail this test on the divergence.
    check = check_state_dict(Parity(), persistent=False)
    print(check)
    assert [(f.candidate, f.cause) for f in check.findings] == [("feature_mean", "buffer-differs")]


@pytest.mark.parity
def test_keras_file(parity):
    import keras

    def build():
        layers = keras.layers.Dense(16), keras.layers.BatchNormalization(), keras.layers.Dense(1)
        return keras.Sequential([keras.Input((8,)), *layers])

    def rebuild(directory):
        model = build()  # Keras gives its layers new names
        model.load_weights(directory / "model.keras")
        return model

    def save(model, directory):
        model.save(directory / "model.keras")

    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).standard_normal((32, 8), dtype=np.float32)
    model = build()
    model(x, training=True)
    parity.inputs(x)
    parity.roundtrip(model, save, lambda d: keras.saving.load_model(d / "model.keras"))
    parity.roundtrip(model, save, rebuild)
