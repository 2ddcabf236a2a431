"""A port that keeps as bare parameters what the reference keeps in layers of their own."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_parity import Parity
from pytest_parity.localize.reference import LiveReference

WIDTH, GRID = 8, 7
BY_SIZE = {"size": (3, 4)}
BY_FACTOR = {"scale_factor": (3.1 / GRID, 4.1 / GRID)}


def embed(model, x):
    table = F.interpolate(model.table, mode="bicubic", **model.target).flatten(2).mT
    return torch.cat([model.token.expand(len(x), -1, -1), model.stem(x) + table], 1)


class Embedding(nn.Module):
    def __init__(self, target):
        super().__init__()
        self.target = target
        self.token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.unused = nn.Parameter(torch.zeros(1, WIDTH))
        self.table = nn.Parameter(torch.randn(1, WIDTH, GRID, GRID))
        self.stem, self.drop = nn.Linear(5, WIDTH), nn.Dropout(0)

    def forward(self, x):
        return self.drop(embed(self, x))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return x * self.factor


class Original(nn.Module):
    def __init__(self, target):
        super().__init__()
        self.embedding, self.mix, self.gain = Embedding(target), nn.Linear(WIDTH, WIDTH), Gain()
        self.out, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = self.embedding(x)
        return self.norm(self.out(x + self.gain(self.mix(x))))


class Port(nn.Module):
    def __init__(self, source, fault, target):
        super().__init__()
        self.fault, self.target = fault, target
        self.token, self.table = source.embedding.token, source.embedding.table
        self.stem, self.mix, self.g = source.embedding.stem, source.mix, source.gain.factor
        self.out, self.norm = source.out, source.norm

    def forward(self, x):
        x = embed(self, x)
        mixed = self.mix(x)
        x = self.out(x + (mixed if self.fault == "no-gain" else self.g * mixed))
        return x if self.fault == "no-norm" else self.norm(x)


def finding(fault=None, ours=BY_SIZE, theirs=BY_SIZE, **filled):
    def build():
        torch.manual_seed(0)
        return Original(ours).eval()

    port = Port(build(), fault, theirs).eval()
    for name, value in filled.items():
        port.get_parameter(name).data.fill_(value)
    (found,) = Parity().bisect(build(), port, inputs=torch.randn(2, 12, 5)).findings
    return found


@pytest.mark.parametrize("filled", [{"g": 1}, {"token": 0}, {"token": 0, "table": 0}])
def test_a_parameter_that_was_never_loaded(filled):
    found = finding(**filled)
    assert (found.cause, found.confirmed) == ("weight-differs", True), found
    for name, value in filled.items():
        assert f"{name} is all {value}, as if it was never loaded" in found.message


def test_an_idle_step_is_not_called_missing_where_the_reference_has_no_weights(monkeypatch):
    monkeypatch.setattr(LiveReference, "read", lambda self, weight: None)  # as with a recording
    found = finding(g=1)
    assert (found.cause, found.confirmed) == ("weight-differs", False), found
    assert found.message.startswith("g is all 1, as if it was never loaded")


@pytest.mark.parametrize("layer", ["gain", "norm"])
def test_a_step_that_is_left_out_even_at_the_very_end(layer):
    found = finding(f"no-{layer}")
    assert (found.cause, found.confirmed) == ("missing-op", True), found
    assert f"leaves out the reference's {layer}," in found.message


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (BY_SIZE, BY_FACTOR, "has scale_factor=(0.442857, 0.585714), and needs size=(3, 4)"),
        (BY_FACTOR, BY_SIZE, "has size=(3, 4), and needs scale_factor=(0.442857, 0.585714)"),
        (BY_SIZE, {"size": (4, 3)}, "has size=(4, 3), and needs size=(3, 4)"),
    ],
)
def test_a_table_that_is_resized_in_another_way(ours, theirs, words):
    found = finding(ours=ours, theirs=theirs)
    assert (found.cause, found.confirmed) == ("shift", True), found
    assert words in found.message


def test_a_table_that_is_resized_to_another_grid_gets_the_size_that_it_needs():
    found = finding(theirs={"size": (2, 6)})
    assert (found.cause, found.confirmed) == ("shift", True), found
    assert "interpolate (test_bare_parameters.py:" in found.message
    assert "needs (3, 4)" in found.message
