"""Right weights and right arithmetic, put together wrongly: sizes, heads, axes and order."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_parity import Parity, backends
from pytest_parity.backends import Capability
from tests.diagnose.viewer import Viewer, pair


def without_recorded_calls(monkeypatch):
    adapter = backends.named("torch")
    can = adapter.backend.can & ~Capability.RECORD_OPS
    monkeypatch.setattr(adapter, "backend", replace(adapter.backend, can=can))


def first_finding(original, port, inputs, **calls):
    return Parity().bisect(original, port, inputs=inputs, **calls).findings[0]


def exchange(a, b):
    ours, theirs = ({k: v.clone() for k, v in each.state_dict().items()} for each in (a, b))
    a.load_state_dict(theirs)
    b.load_state_dict(ours)


@pytest.mark.parametrize(
    ("faults", "cause", "words"),
    [
        ("heads", "layout", "has 2 heads, and the reference's 4"),
        ("split", "layout", "reshape to (3, 9, 4, 6), then swap axes 1 and 2"),
        ("merge", "layout", "swap axes 1 and 2 first"),
        ("split merge", "layout", "swap them back before the merge"),
        ("time-first", "layout", "takes heads for time"),
        ("softmax", "layout", "has dim=-2, and needs -1"),
        ("same", "shift", "has pad=(0, 1, 0, 1), and needs pad=(1, 1, 1, 1)"),
        ("reflect", "padding", "has mode='reflect', and needs mode='constant'"),
        ("last-token", "shift", "must be 0"),
        ("mean", "extra-op", "takes the mean, and the reference the first position"),
        ("rms", "missing-op", "the reference has a layer norm"),
        ("normalised", "extra-op", "without its steps from sub"),
    ],
)
def test_a_fault_in_code(faults, cause, words):
    found = first_finding(*pair(*faults.split()))
    assert (found.cause, found.confirmed) == (cause, True), found
    assert words in found.message


def test_two_layers_that_hold_each_others_weights():
    original, port, images = pair()
    exchange(port.look.q, port.look.k)
    found = first_finding(original, port, images)
    assert (found.cause, found.confirmed) == ("weight-permuted", True)
    assert "look.q" in found.message and "look.k" in found.message


@pytest.mark.parametrize("calls_can_change", [True, False])
def test_heads_in_another_order_are_no_other_count_and_no_exchange(calls_can_change, monkeypatch):
    if not calls_can_change:
        without_recorded_calls(monkeypatch)
    found = first_finding(*pair("rolled"))
    if calls_can_change:
        assert found.confirmed and found.message.startswith("roll (") and "needs 0" in found.message
    else:
        assert found.cause == "unknown"


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("unscaled", "scale", "which is 1/sqrt(6)"),
        ("causal", "mask", "is causal"),
        ("heads", "layout", "has 2 heads, and the reference's 4"),
        ("merge", "layout", "merged by a reshape alone"),
        ("epsilon", "norm-epsilon", "is 0.001 and the reference's 1e-05"),
        ("halved", "scale", "the output of mlp.2 must be multiplied by 2"),
        ("last-token", "shift", "takes the last position"),
    ],
)
def test_a_step_is_rebuilt_where_its_calls_cannot_change(fault, cause, words, monkeypatch):
    without_recorded_calls(monkeypatch)  # as for JAX and ONNX
    found = first_finding(*pair(fault))
    assert (found.cause, found.confirmed) == (cause, True), found
    assert words in found.message


@pytest.mark.parametrize("hidden", [41, 64])
def test_a_layer_of_another_width_is_no_wrong_weight(hidden):
    found = first_finding(*pair(hidden=hidden))
    assert (found.cause, found.confirmed) == ("shape", False)
    assert f"mlp.0.weight has the shape ({hidden}, 24), and the reference's (40" in found.message


class Sum(nn.Module):
    def __init__(self, *widths):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(12, width) for width in widths)

    def forward(self, x):
        return sum(each for part in self.parts for each in part(x).tanh().split(4, -1))


@pytest.mark.parametrize(("widths", "cause"), [((16, 16), "shape"), ((16,), "weight-differs")])
def test_a_layer_as_wide_as_two_is_fused_only_if_it_stands_for_both(widths, cause):
    torch.manual_seed(0)
    assert first_finding(Sum(8, 8), Sum(*widths), torch.randn(9, 12)).cause == cause


def test_a_norm_that_runs_out_of_turn_is_no_wrong_weight():
    found = first_finding(*pair("norm-reused"))
    assert (found.cause, found.confirmed) == ("missing-op", False)
    assert "the reference's first, but runs in place of second" in found.message


def test_a_norm_with_another_norms_weights_is():
    original, port, images = pair()
    exchange(port.first, port.second)
    found = first_finding(original, port, images)
    assert (found.cause, found.confirmed) == ("weight-permuted", True)
    assert "the reference's second." in found.message


class Patches(Viewer):
    """The input reaches a layer, where it is judged."""

    def forward(self, images):
        if self.faults:
            images = self.faults[0](images)
        return self.patches(images)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x * 2 - 1, "(x - 0.5) / 0.5"),
        (lambda x: (x - torch.tensor([0.5, 0.4, 0.3])[:, None, None]) / 0.25, "[0.5, 0.4, 0.3]"),
    ],
)
def test_an_input_that_is_normalised_twice(change, words):
    original, port = Patches().eval(), Patches(change).eval()
    port.load_state_dict(original.state_dict())
    found = first_finding(original, port, torch.rand(3, 3, 6, 6))
    assert (found.cause, found.confirmed) == ("scale", True)
    assert words in found.message


@pytest.mark.parametrize(
    ("layer", "theirs", "words"),
    [
        (nn.MultiheadAttention, {"num_heads": 2}, "has 2 heads, and the reference's 4"),
        (nn.MultiheadAttention, {"batch_first": False}, "batch_first"),
        (nn.LSTM, {"batch_first": False}, "batch_first"),
        (nn.GRU, {"batch_first": False}, "batch_first"),
    ],
)
def test_a_stock_layer_with_another_setting(layer, theirs, words):
    attends = layer is nn.MultiheadAttention
    ours = {"batch_first": True, **({"num_heads": 4} if attends else {"hidden_size": 8})}
    torch.manual_seed(0)
    original, port = (nn.ModuleList([layer(8, **each)]).eval() for each in (ours, ours | theirs))
    port.load_state_dict(original.state_dict())

    def call(model, x):
        return model[0](*[x] * (3 if attends else 1))[0]

    found = first_finding(original, port, torch.randn(3, 5, 8), ref_call=call, cand_call=call)
    assert (found.cause, found.confirmed) == ("layout", True), found
    assert words in found.message


class Strip(nn.Module):
    """A residual convolution along a padded sequence, and then its mean."""

    def __init__(self, fault=None):
        super().__init__()
        torch.manual_seed(0)
        reach = 1 if fault == "dilation" else 2
        self.words, self.places = nn.Embedding(20, 6), nn.Embedding(9, 6)
        self.conv, self.head = nn.Conv1d(6, 6, 3, 1, reach, reach), nn.Linear(6, 8)
        self.norm, self.done, self.fault = nn.LayerNorm(6), nn.Identity(), fault

    def forward(self, ids, real):
        x = self.words(ids) + self.words(real)
        x = self.norm(x if self.fault == "no-places" else x + self.places(torch.arange(9))).mT
        x = x + self.conv(x).relu() if self.fault == "relu" else (x + self.conv(x)).relu()
        shares = torch.ones_like(real) if self.fault == "pads" else real
        pooled = (self.done(x.mT) * shares[..., None]).sum(1) / shares.sum(1, keepdim=True)
        return F.normalize(self.head(pooled), dim=0 if self.fault == "axis" else -1)


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("dilation", "shift", "dilation=(2,)"),
        ("no-places", "missing-op", "must add what the reference has as the output of places"),
        ("relu", "op-order", "must come before relu"),
        ("pads", "padding", "the reference the mean without the padding"),
        ("axis", "layout", "has dim=0"),
    ],
)
def test_a_fault_around_a_convolution(fault, cause, words):
    original, port = Strip().eval(), Strip(fault).eval()
    inputs = torch.randint(20, (3, 9)), (torch.arange(9) < torch.tensor([[9], [6], [7]])).long()
    found = first_finding(original, port, inputs)
    assert (found.cause, found.confirmed) == (cause, True), found
    assert words in found.message


class Residual(nn.Linear):
    def __init__(self, join):
        torch.manual_seed(0)
        super().__init__(8, 8)
        self.join = join

    def forward(self, x):
        return self.join(x, super().forward(x))


def test_an_activation_that_belongs_on_one_term_of_a_sum():
    original, port = Residual(lambda x, y: x + y.relu()), Residual(lambda x, y: (x + y).relu())
    found = first_finding(original, port, torch.randn(9, 8))
    assert (found.cause, found.confirmed) == ("op-order", True), found
    assert "must come before add" in found.message and "on its argument 1" in found.message


def test_an_unknown_cause_lists_the_settings_that_differ():
    class Warp(nn.Linear):
        def forward(self, x):
            return super().forward(x.roll(1, 0) * x if self.turns == 1 else x.flip(0).cumsum(0))

    original, port = nn.Sequential(Warp(8, 8)).eval(), nn.Sequential(Warp(8, 8)).eval()
    port.load_state_dict(original.state_dict())
    original[0].turns, port[0].turns = 1, 3
    found = first_finding(original, port, torch.randn(9, 8))
    assert found.cause == "unknown"
    assert "its turns is 3, and the reference's 1" in found.details
