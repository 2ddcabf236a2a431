"""Causes inside a torch port, which writes its norms, attention and activations out by hand."""

import pytest
import torch
from torch import nn

from pytest_parity import Parity, diagnose
from pytest_parity.diagnose import engine
from pytest_parity.localize import segments
from tests.diagnose.speller import pair


def bisect(original, port, inputs):
    return Parity().bisect(original, port, inputs=inputs)


def test_a_correct_port_is_never_rerun_for_causes(monkeypatch):
    calls = []
    monkeypatch.setattr(segments, "_recorded", lambda *args: calls.append(args))
    assert bisect(*pair())
    assert not calls


@pytest.mark.parametrize(
    ("place", "fault", "cause", "words"),
    [
        ("tower.0.a", "epsilon", "norm-epsilon", "is 0.0003 and the reference's 0.001"),
        ("tower.1.b", "epsilon-outside", "norm-epsilon", "after the square root"),
        ("tower.1.a", "unbiased", "scale", "needs unbiased=False; by default it divides by n - 1"),
        ("tower.0.b", "one-plus-gain", "scale", "multiplies by 1 + w"),
        ("tower.1", "gelu", "activation", "exact GELU, the candidate GELU's tanh form"),
        ("tower.0", "base", "rope", "base is 10,000 and the reference's 20,000"),
        ("tower.1", "pairs", "rope", "rotates neighbouring pairs"),
        ("tower.0", "no-rotation", "rope", "has no rotary positions"),
        ("tower.1", "keys-not-rotated", "rope", "16 channels in 1 tensor"),
        ("tower.0", "tiled", "layout", "its copies"),
        ("tower.1", "scale", "scale", "multiplied by 2"),
        ("tower.0", "window", "mask", "a window of 5"),
        ("tower.1", "not-causal", "mask", "no later one"),
        ("tower.0", "half", "precision", "the cast to float16 (speller.py:"),
        ("tower.1", "coarse", "precision", "the cast to bfloat16"),
        ("tower.0", "dropout", "training-mode", "dropout"),
        ("tower.0", "bias-twice", "offset", "tower.0.thin.bias"),
        ("tower.1", "residual", "extra-op", "the output of blocks.1.norm1"),
        ("", "positions", "shift", "2 higher"),
        ("", "no-norm", "missing-op", "leaves out the reference's norm"),
    ],
)
def test_a_fault_in_code(place, fault, cause, words):
    original, port, inputs = pair()
    port.get_submodule(place).fault = fault
    found = bisect(original, port, inputs).findings[0]
    assert (found.cause, found.confirmed) == (cause, True), found
    assert words in found.message


def one_row(table):
    table[4] = 0
    return table


@pytest.mark.parametrize(
    ("name", "change", "cause", "words"),
    [
        ("tower.0.tell.weight", torch.t, "weight-transposed", "transposed"),
        ("tower.1.wide.weight", lambda w: w.roll(48, 0), "weight-permuted", "2 blocks of 48"),
        ("slots.weight", one_row, "weight-differs", "only row 4 of 40"),
        ("tower.1.b.g", torch.ones_like, "weight-differs", "never loaded"),
        ("guess.weight", lambda w: w.half().float(), "precision", "rounded to float16"),
    ],
)
def test_a_fault_in_a_weight_and_every_trial_is_undone(name, change, cause, words):
    original, port, inputs = pair()
    weight = port.get_parameter(name)
    weight.data = change(weight.data.clone()).contiguous()
    before = {key: value.clone() for key, value in port.state_dict().items()}
    (found,) = bisect(original, port, inputs).findings
    assert (found.cause, found.confirmed) == (cause, True), found
    assert name in found.message
    assert words in found.message
    assert all(torch.equal(value, before[key]) for key, value in port.state_dict().items())


@pytest.mark.parametrize("cause", ["weight-differs", "weight-transposed"])
def test_a_wrong_weight_in_a_16_bit_port(cause):
    torch.manual_seed(0)
    original, port = (nn.Sequential(nn.Linear(8, 24), nn.Linear(24, 8)).eval() for _ in range(2))
    port[0].load_state_dict(original[0].state_dict())
    if cause == "weight-transposed":
        port[1].weight.data = original[1].weight.data.T.reshape(8, 24)
    check = Parity().bisect(
        original, port.bfloat16(), inputs=torch.randn(12, 8), cand_call=lambda m, x: m(x.bfloat16())
    )
    found = check.findings[0]
    assert (found.candidate, found.cause, found.confirmed) == ("1", cause, True)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(nn.BatchNorm1d.reset_running_stats, "buffer-differs"), (nn.Module.train, "training-mode")],
)
def test_batch_norm(spoil, cause):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 24), nn.BatchNorm1d(24), nn.Linear(24, 8))
        model[1].running_mean.normal_()
        model[1].running_var.uniform_(0.5, 2)
        return model.eval()

    original, port = build(), build()
    spoil(port[1])
    (found,) = bisect(original, port, torch.randn(12, 8)).findings
    assert (found.candidate, found.cause, found.confirmed) == ("1", cause, True)


def test_each_of_several_faults_gets_its_own_cause():
    original, port, inputs = pair()
    port.tower[0].fault, port.tower[1].fault = "scale", "window"
    assert [f.cause for f in bisect(original, port, inputs).findings] == ["scale", "mask"]


def test_a_fault_of_no_known_kind_is_unknown_and_shows_its_shape():
    original, port, inputs = pair()
    port.tower[1].fault = "strange"
    (found,) = bisect(original, port, inputs).findings
    assert (found.cause, found.confirmed) == ("unknown", False)
    assert sum("error along axis" in line for line in found.details) == 3


def test_a_hypothesis_that_raises_is_logged_and_the_rest_are_tried(monkeypatch, caplog):
    def broken_guess(evidence):
        raise ValueError("no good")

    monkeypatch.setattr(engine, "HYPOTHESES", (broken_guess, *diagnose.HYPOTHESES))
    original, port, inputs = pair()
    port.tower[0].fault = "gelu"
    with caplog.at_level("DEBUG", "pytest_parity"):
        check = bisect(original, port, inputs)
    assert [finding.cause for finding in check.findings] == ["activation"]
    assert "broken_guess could not be tried" in caplog.messages
    assert "no good" not in str(check)


class Gated(nn.Module):
    def __init__(self, gate):
        super().__init__()
        torch.manual_seed(0)
        self.inner, self.gain, self.gate = nn.Linear(12, 12), nn.Parameter(torch.randn(12)), gate

    def forward(self, x):
        return (self.inner(x) * self.gate(self.gain)).sin()


def test_no_call_is_tried_in_place_on_a_weight():
    original, port = Gated(lambda gain: gain.abs().sqrt()), Gated(nn.functional.relu)
    assert not bisect(original, port, torch.randn(3, 7, 12))
    assert torch.equal(port.gain, original.gain)


class Spread(nn.Linear):
    def __init__(self, correction):
        torch.manual_seed(0)
        super().__init__(12, 12)
        self.correction = correction

    def forward(self, x):
        h = super().forward(x)
        return (h + h / h.std(-1, correction=self.correction, keepdim=True)).sin()


@pytest.mark.parametrize(
    ("correction", "words"),
    [(None, "needs correction=0; by default"), (2, "has correction=2, and needs correction=0")],
)
def test_a_deviation_with_another_correction(correction, words, caplog):
    caplog.set_level("DEBUG", "pytest_parity")
    (found,) = bisect(Spread(0), Spread(correction), torch.randn(3, 7, 12)).findings
    assert (found.cause, found.confirmed) == ("scale", True), found
    assert words in found.message
    assert not any(record.exc_info for record in caplog.records), caplog.text
