"""Ports whose layers are not the reference's one for one, and facts that need no trial."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.mutants.pairs import ported
from pytest_parity import Parity, load


def only_finding(reference, candidate, inputs, **options):
    check = Parity().bisect(reference, candidate, inputs=inputs, **options)
    assert len(check.findings) == 1, check
    return check.findings[0]


def seeded(build):
    torch.manual_seed(0)
    model = build().eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return model


def exported(model, x, folder):
    torch.onnx.export(model, (x,), folder / "port.onnx", dynamo=False, opset_version=17)
    return load(f"onnx:{folder / 'port.onnx'}")


def first_output(graph, x):
    return graph(x)[0]


class Top(nn.Module):
    """Does much in its own `forward`."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.inward, self.norm, self.head = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 5)
        self.places = nn.Parameter(torch.randn(1, 6, 16))

    def forward(self, x):
        h = self.inward(x)
        if self.fault != "places":
            h = h + self.places
        h = h + torch.sin(
            torch.arange(6.0)[:, None] * torch.arange(16.0) / (9 if self.fault == "table" else 7)
        )
        return self.head(F.gelu(self.norm(h)))


X = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))


def test_a_bare_parameter_that_is_never_read():
    found = only_finding(seeded(Top), seeded(lambda: Top("places")), X)
    assert (found.cause, found.confirmed) == ("missing-op", True), found
    assert found.lines[0].text == "h = h + self.places"
    assert any("the candidate does not read places" in detail for detail in found.details), found


def test_a_parameter_that_the_reference_never_reads():
    found = only_finding(seeded(lambda: Top("places")), seeded(Top), X)
    assert any("the reference does not read places" in detail for detail in found.details), found


@pytest.mark.slow
def test_a_constant_of_a_graph_is_no_weight(tmp_path):
    graph = exported(seeded(lambda: Top("table")), X, tmp_path)
    found = only_finding(seeded(Top), graph, X, cand_call=first_output)
    assert found.confirmed and "is not what the reference computes" in found.message, found


@pytest.mark.slow
def test_a_group_norm_of_several_nodes_is_one_layer(tmp_path):
    def net(epsilon):
        layers = nn.Conv2d(3, 16, 3), nn.GroupNorm(4, 16, epsilon), nn.Conv2d(16, 4, 1)
        return nn.Sequential(*layers)

    x, reference = torch.randn(2, 3, 9, 9), seeded(lambda: net(1e-5))
    sound = Parity().bisect(
        reference, exported(reference, x, tmp_path), inputs=x, cand_call=first_output
    )
    assert sound.ok and not sound.notes, sound
    graph = exported(seeded(lambda: net(1e-2)), x, tmp_path)
    found = only_finding(reference, graph, x, cand_call=first_output)
    assert (found.reference, found.cause, found.confirmed) == ("1", "norm-epsilon", True), found


class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x


class Stacked(nn.Module):
    def __init__(self, apart):
        super().__init__()
        self.stack = nn.Parameter(torch.stack([layer.weight for layer in apart.layers]))

    def forward(self, x):
        for index in range(4):
            x = x + F.linear(x, self.stack[index]).tanh()
        return x


def test_one_slice_of_a_stacked_weight():
    reference = seeded(Apart)
    port = Stacked(reference)
    port.stack.data[2] = port.stack.data[2].T.clone()
    found = only_finding(reference, port, X)
    assert (found.cause, found.confirmed) == ("weight-transposed", True), found
    assert found.message.startswith("stack[2]")


def test_the_first_layer_of_another_shape():
    def net(stride):
        layers = nn.Conv1d(1, 8, 10, 5), nn.GELU(), nn.Conv1d(8, 8, 3, stride), nn.Conv1d(8, 4, 3)
        return nn.Sequential(*layers)

    check = Parity().bisect(
        seeded(lambda: net(2)), seeded(lambda: net(1)), inputs=torch.randn(2, 1, 400)
    )
    found = check.findings[0]
    assert (found.candidate, found.cause) == ("2", "shape"), check
    assert found.details == ("its stride is (1,), and the reference's (2,)",)


def test_other_ids_of_the_same_shape():
    reference = seeded(lambda: nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8)))
    ids = torch.tensor([[3, 9, 4, 7]])
    found = only_finding(
        reference, copy.deepcopy(reference), ids, cand_call=lambda m, x: m(x + (x == 4))
    )
    assert found.cause == "inputs", found
    assert "at (0, 2) the reference has 4 and the candidate 5" in found.message


def test_other_float_inputs():
    found = only_finding(seeded(Top), seeded(Top), X, cand_call=lambda m, x: m(x / 255))
    assert "the two sides are given different inputs" in found.details, found


class Repeating(nn.Module):
    """A layer run twice is matched with the next that reads its input, and has sound weights."""

    def __init__(self, twice):
        super().__init__()
        self.twice, self.first, self.second = twice, nn.LayerNorm(8), nn.LayerNorm(8)

    def forward(self, x):
        x = self.first(x)
        return self.second(self.first(x) if self.twice else x)


def test_a_layer_that_runs_twice_is_not_said_to_have_wrong_weights():
    check = Parity().bisect(
        seeded(lambda: Repeating(False)), seeded(lambda: Repeating(True)), inputs=X
    )
    assert check.findings[0].cause == "extra-op", check
    assert not any(f.confirmed and f.cause.startswith("weight") for f in check.findings), check


class Centred(nn.Module):
    """Its error is one number for each channel, but another on every input."""

    def __init__(self, centred):
        super().__init__()
        self.centred, self.inner = centred, nn.Linear(8, 8)

    def forward(self, x):
        return self.inner(x) + (x.flatten(0, 1).median(0).values.exp().erf() if self.centred else 0)


def test_a_fitted_repair_must_hold_on_a_second_input():
    found = only_finding(seeded(lambda: Centred(True)), seeded(lambda: Centred(False)), X)
    assert not (found.cause == "offset" and found.confirmed), found
    assert "the same repair did not hold on a second input" in found.details, found


@pytest.mark.slow
def test_padded_positions_that_alone_differ():
    pair = ported("roberta")
    calls = {"ref_call": pair.ref_call, "cand_call": pair.cand_call}
    found = only_finding(pair.reference, pair.build(pair.module), pair.inputs, **calls)
    assert (found.cause, found.confirmed) == ("padding", True), found
    assert "mask=" in found.message
