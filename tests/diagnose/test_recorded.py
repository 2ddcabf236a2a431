"""Causes against a recording, which has no operations to take a value from and no weights."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_parity import Parity
from pytest_parity.sides.recordings.recorder import Recorder
from pytest_parity.sides.recordings.replayer import Replayer
from pytest_parity.sides.recordings.scopes import REHEARSING
from pytest_parity.sides.recordings.script import Subject
from pytest_parity.sides.specs import Spec
from tests.diagnose.viewer import pair

IMAGES = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))
POOL = partial(F.avg_pool2d, kernel_size=3, padding=1)


@pytest.fixture
def first_finding(tmp_path):
    """Records the reference against itself, and then holds the port against the recording."""

    def run(reference, port, inputs):
        path = tmp_path / "__parity__" / "test_port" / "test.json"
        subject = Subject(path, tmp_path, "test", Spec.parse("py:absent:build"))
        recorder, token = Recorder(subject, reference, 10**6), REHEARSING.set(True)
        try:
            Parity().bisect(recorder.model, copy.deepcopy(reference), inputs=inputs)
        finally:
            REHEARSING.reset(token)
        recorder.save()
        return Parity().bisect(Replayer(subject).model, port, inputs=inputs).findings[0]

    return run


class Between(nn.Module):
    """A function between two layers."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function, self.last = nn.Conv2d(3, 8, 1), function, nn.Conv2d(8, 4, 1)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


@pytest.mark.parametrize(
    ("function", "ref", "cand", "cause"),
    [
        (partial(F.pad, pad=(1, 1, 1, 1)), {"mode": "reflect"}, {}, "padding"),
        (F.pad, {"pad": (3, 0)}, {"pad": (1, 2)}, "shift"),
        (F.group_norm, {"num_groups": 4}, {"num_groups": 1}, "layout"),
        (POOL, {"count_include_pad": False}, {}, "padding"),
        (partial(F.interpolate, size=9), {"mode": "bicubic"}, {"mode": "bilinear"}, "shift"),
        (partial(F.interpolate, size=9, mode="bilinear"), {"align_corners": True}, {}, "shift"),
    ],
)
def test_a_stock_call_gets_the_argument_that_it_needs(first_finding, function, ref, cand, cause):
    reference, port = Between(partial(function, **ref)), Between(partial(function, **cand))
    found = first_finding(reference.eval(), port.eval(), IMAGES)
    assert (found.cause, found.confirmed) == (cause, True), found
    ((name, value),) = ref.items()
    assert f"needs {name}={value!r}" in found.message


def test_a_variance_that_is_unbiased_by_position(first_finding):
    reference = Between(lambda x: x / x.std(1, False, True))
    port = Between(lambda x: x / x.std(1, True, True))
    found = first_finding(reference.eval(), port.eval(), IMAGES)
    assert (found.cause, found.confirmed) == ("scale", True), found
    assert "has unbiased=True, and needs unbiased=False" in found.message


def test_two_layers_that_hold_each_others_weights(first_finding):
    original, port, images = pair()
    port.look.q, port.look.k = port.look.k, port.look.q
    found = first_finding(original, port, images)
    assert (found.cause, found.confirmed) == ("weight-permuted", True), found
    assert "look.q" in found.message and "look.k" in found.message


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up, self.down = nn.Linear(6, 8), nn.Linear(6, 8), nn.Linear(8, 6)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Fused(nn.Module):
    """It reads the gate first, and holds it last."""

    def __init__(self, source):
        super().__init__()
        self.both, self.down = nn.Linear(6, 16), source.down
        self.both.weight.data = torch.cat([source.up.weight, source.gate.weight])
        self.both.bias.data = torch.cat([source.up.bias, source.gate.bias])

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def test_blocks_of_a_fused_weight_in_another_order(first_finding):
    found = first_finding(Gated().eval(), Fused(Gated()).eval(), IMAGES)
    assert (found.cause, found.confirmed) == ("weight-permuted", True), found
    assert "in the order up, gate" in found.message
