"""Graphs from onnxruntime's float16 converter, which cannot be rerun with more digits."""

import copy
import warnings

import onnx
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

from pytest_parity import Parity, load

WIDTH = 32
IDS = torch.randint(0, 40, (2, 16), generator=torch.Generator().manual_seed(0))


class Encoder(nn.Module):
    """`sharpness` multiplies the scores, which in a trained model reach 20 and more."""

    def __init__(self, seed, eps=1e-5, sharpness=1.0):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.norm = nn.Embedding(40, WIDTH), nn.LayerNorm(WIDTH, eps)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.sharpness = sharpness
        for weight in self.norm.parameters():
            weight.data += 0.1 * torch.randn(WIDTH)
        self.eval()

    def forward(self, ids):
        x = self.norm(self.words(ids))
        scores = self.query(x) @ self.key(x).transpose(1, 2) * self.sharpness
        return x + self.out(scores.softmax(-1) @ self.value(x))


@pytest.fixture
def converted(tmp_path):
    def convert(model):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.onnx"
        with warnings.catch_warnings(action="ignore"):
            # Before opset 17 a norm is written out, and its epsilon is a tensor to be converted.
            names = {"input_names": ["ids"], "output_names": ["hidden"]}
            torch.onnx.export(model, (IDS,), path, dynamo=False, opset_version=14, **names)
        onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
        return load(f"onnx:{path}")

    return convert


def bisect(reference, graph):
    return Parity().bisect(reference, graph, inputs=IDS, cand_call=lambda m, x: m(x)["hidden"])


@pytest.mark.parametrize(("seed", "eps"), enumerate([1e-12, 1e-6, 1e-5]))
def test_an_epsilon_with_no_float16_value_is_the_same_and_another_is_not(converted, seed, eps):
    reference = Encoder(seed, eps)
    assert (check := bisect(reference, converted(reference))), check
    other = Encoder(seed, max(2 * eps, 2e-7))
    assert [f.cause for f in bisect(reference, converted(other)).findings] == ["norm-epsilon"]


def test_in_float32_such_epsilons_differ():
    check = Parity().bisect(Encoder(0, 1e-7), Encoder(0, 2.0**-23), inputs=IDS)
    assert [finding.cause for finding in check.findings] == ["norm-epsilon"]


@pytest.mark.parametrize("seed", range(3))
def test_a_sharp_softmax_makes_much_of_one_rounding_and_a_wrong_scale_more(converted, seed):
    reference = Encoder(seed, sharpness=6)
    assert (check := bisect(reference, converted(reference))), check
    assert not bisect(reference, converted(Encoder(seed, sharpness=6 * 1.05)))


def test_a_layer_that_is_off_by_a_hundredth_is_placed(converted):
    reference = Encoder(0, sharpness=6)
    port = copy.deepcopy(reference)
    port.value.weight.data *= 1.01
    check = bisect(reference, converted(port))
    assert [finding.reference for finding in check.findings] == ["value"], check


@pytest.mark.parametrize("seed", range(2))
def test_weights_too_small_for_float16_are_the_same_and_a_changed_one_is_not(converted, seed):
    def weights(check):
        return next(each for each in check if each.kind == "weights")

    reference = Encoder(seed)
    reference.words.weight.data[3, :4] = torch.tensor([1e-9, -1e-9, 2e-8, -4e-8])
    checks = Parity().check(reference, converted(reference), inputs=IDS, budget=0)
    assert all(checks), checks
    port = copy.deepcopy(reference)
    port.words.weight.data[3, 0] = 2e-7
    assert not weights(Parity().check(reference, converted(port), inputs=IDS, budget=0))


def test_nodes_that_the_converter_left_out_of_order_are_all_judged(converted, tmp_path):
    reference = Encoder(0)
    converted(reference)
    graph = onnx.load(tmp_path / "0.onnx")
    early = next(node for node in graph.graph.node if node.op_type == "Softmax")
    graph.graph.node.append(early)
    graph.graph.node.remove(early)
    onnx.save(graph, tmp_path / "unsorted.onnx")
    check = bisect(reference, load(f"onnx:{tmp_path / 'unsorted.onnx'}"))
    assert check and check.coverage.parameters == check.coverage.total_parameters, check
