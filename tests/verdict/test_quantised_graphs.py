"""A graph from onnxruntime's quantisers passes with no tolerance, and a fault in it is placed."""

import copy
import sys
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from onnxruntime.transformers import optimizer
from torch import nn

from fixtures import quantising
from fixtures.folders import BERT_INPUTS, TEXT, bert, exported, saved
from fixtures.quantising import QDQ, QOPERATOR, change, editing, nodes, token_batches
from pytest_parity import Parity, load
from pytest_parity.report.verdict import verdict
from tests.verdict.test_recorded_check import Gate, outcome

SAME = "same", [], []
PRODUCTS = {"op_types_to_quantize": ["MatMul", "Gemm"]}
batches = partial(token_batches, TEXT["vocab_size"])
OF_TEXT = {
    "dynamic": quantising.dynamic,
    "per-channel": partial(quantising.dynamic, per_channel=True, reduce_range=True),
    "qdq": lambda *paths: quantising.static(*paths, batches(padded=True), **QDQ, **PRODUCTS),
    "qoperator": lambda *paths: quantising.static(
        *paths, batches(padded=True), **QOPERATOR, **PRODUCTS, per_channel=True
    ),
    "4-bit": partial(quantising.four_bits, op_types_to_quantize=("MatMul", "Gather")),
    "symmetric 4-bit": partial(quantising.four_bits, is_symmetric=True),
}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """A BERT, its graph in floats, and what each quantiser makes of that."""
    root, model = tmp_path_factory.mktemp("int8"), bert()
    outputs = ["last_hidden_state", "pooler_output"]
    floats = exported(root / "float.onnx", model, lambda made: made[:2], BERT_INPUTS, outputs)
    graphs = {mode: make(floats, root / f"{mode}.onnx") for mode, make in OF_TEXT.items()}
    return SimpleNamespace(model=model, floats=floats, graphs=graphs)


def checked(reference, path, **options):
    return Parity().check(reference, load(f"onnx:{path}"), **options)


def report(checks):
    return " ".join(verdict(checks, ["a", "b"], []).split())


def faults(checks):
    return [finding for check in checks for finding in check.findings]


@pytest.mark.parametrize("mode", OF_TEXT)
def test_a_correct_graph_is_the_same_and_its_cost_is_told(text, mode):
    checks = checked(text.model, text.graphs[mode])
    assert outcome(checks) == SAME, report(checks)
    assert "is a rounding of the reference's" in report(checks)
    assert "quantising costs a relative error of" in report(checks)


@pytest.mark.parametrize("mode", OF_TEXT)
def test_a_wrong_float_step_is_placed_and_named(text, mode, tmp_path):
    with editing(text.graphs[mode], tmp_path / "b.onnx") as graph:
        quantising.relu_for_gelu(graph)
    (fault,) = faults(checked(text.model, tmp_path / "b.onnx", budget=0))
    assert (fault.cause, fault.confirmed) == ("activation", True)
    assert "intermediate_act_fn" in fault.candidate


def test_a_fault_far_under_the_rounding_is_found(text, tmp_path):
    with editing(text.graphs["4-bit"], tmp_path / "b.onnx") as graph:
        norm = nodes(graph, "LayerNormalization")[0]
        next(stated for stated in norm.attribute if stated.name == "epsilon").f = 1e-5
    assert [f.cause for f in faults(checked(text.model, tmp_path / "b.onnx", budget=0))] == [
        "norm-epsilon"
    ]


def test_the_command_needs_no_tolerance_and_a_given_one_limits_the_cost(text, check):
    saved("a", text.model)
    assert check("a", text.graphs["dynamic"]).code == 0
    assert check(text.floats, text.graphs["dynamic"]).code == 0
    assert check("a", text.graphs["dynamic"], "--atol=0.5").code == 0
    assert check("a", text.graphs["dynamic"], "--atol=1e-4").code == 1


def test_a_reference_in_16_bits_has_rounded_the_same_weights(text):
    checks = checked(copy.deepcopy(text.model).bfloat16(), text.graphs["dynamic"], budget=0)
    assert outcome(checks) == SAME, report(checks)


def test_a_graph_in_another_interpreter_is_judged_alike(text, tmp_path):
    with editing(text.graphs["qdq"], tmp_path / "b.onnx") as graph:
        change(graph, nodes(graph, "QuantizeLinear")[-1].input[1], lambda scale: scale / 10)
    port = load(f"onnx:{tmp_path / 'b.onnx'}", python=sys.executable)
    (fault,) = faults(Parity().check(text.model, port, budget=0))
    assert "clips values" in fault.message


def test_a_graph_with_fused_attention_and_embeddings_is_the_same(text, tmp_path):
    fused = optimizer.optimize_model(str(text.floats), "bert", 2, 16, opt_level=0)
    fused.save_model_to_file(str(tmp_path / "fused.onnx"))
    options = {"extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}
    path = quantising.dynamic(tmp_path / "fused.onnx", tmp_path / "b.onnx", **options)
    assert len(nodes(onnx.load(path).graph, "QAttention", "QEmbedLayerNormalization")) == 2
    assert outcome(checked(text.model, path, padding_side="right")) == SAME
    # The fused operators take a mask for a length, in floats as well.
    assert "padded on the left" in report(checked(text.model, path))


@pytest.mark.parametrize("mode", ["dynamic", "qdq", "qoperator"])
def test_weights_that_have_moved_by_less_than_a_step_differ(text, mode):
    tuned = copy.deepcopy(text.model)
    weight = tuned.encoder.layer[0].intermediate.dense.weight.data
    weight += torch.randn_like(weight) * weight.abs().max() / 127 / 4
    first = faults(checked(tuned, text.graphs[mode], budget=0))[0]
    assert first.cause == "weight-differs"
    assert first.reference == "encoder.layer.0.intermediate.dense.weight"


def test_a_wrong_row_that_no_run_reads_differs(text, tmp_path):
    def spoil(table):
        table[200] = table[200, ::-1]
        return table

    with editing(text.graphs["dynamic"], tmp_path / "b.onnx") as graph:
        change(graph, "model.embeddings.word_embeddings.weight_quantized", spoil)
    first = faults(checked(text.model, tmp_path / "b.onnx", budget=0))[0]
    assert (first.cause, first.reference) == ("weight-differs", "embeddings.word_embeddings.weight")


def test_a_grid_far_too_coarse_is_no_rounding(text, tmp_path):
    with editing(text.graphs["dynamic"], tmp_path / "b.onnx") as graph:
        name = nodes(graph, "MatMulInteger")[0].input[1]
        change(graph, name, lambda codes: np.rint(codes / 31))
        change(graph, name.replace("_quantized", "_scale"), lambda scale: scale * 31)
    assert faults(checked(text.model, tmp_path / "b.onnx", budget=0))[0].cause == "weight-differs"


def without_its_zero_point(graph):
    product = nodes(graph, "MatMulInteger")[3]
    product.input[2] = ""
    return product


def with_another_scale(graph):
    reader = nodes(graph, "DequantizeLinear")[-2]
    reader.input[1] = change(graph, reader.input[1], lambda scale: scale * 1.02, "other")
    return reader


def with_another_zero_point(graph):
    reader = nodes(graph, "QLinearMatMul")[0]
    reader.input[2] = change(graph, reader.input[2], lambda zero: zero + 1, "other")
    return reader


@pytest.mark.parametrize(
    ("mode", "plant"),
    [
        ("dynamic", without_its_zero_point),
        ("qdq", with_another_scale),
        ("qoperator", with_another_zero_point),
    ],
)
def test_integers_that_are_read_on_another_grid_are_a_fault(text, mode, plant, tmp_path):
    with editing(text.graphs[mode], tmp_path / "b.onnx") as graph:
        reader = plant(graph)
    first = faults(checked(text.model, tmp_path / "b.onnx", budget=0))[0]
    assert first.candidate.startswith(reader.name), first


@pytest.mark.parametrize(("factor", "said"), [(0.1, "clips values"), (100, "is too coarse")])
def test_a_range_that_does_not_fit_is_a_fault_at_its_node(text, factor, said, tmp_path):
    with editing(text.graphs["qdq"], tmp_path / "b.onnx") as graph:
        (node,) = [n for n in nodes(graph, "QuantizeLinear") if "intermediate/dense" in n.name]
        change(graph, node.input[1], lambda scale: scale * factor)
    (fault,) = faults(checked(text.model, tmp_path / "b.onnx", budget=0))
    assert (fault.candidate, fault.cause) == (node.name, "precision") and said in fault.message


@pytest.mark.parametrize(("padded", "said"), [(True, "too coarse"), (False, "the mask's fill")])
def test_scores_that_are_quantised_with_their_mask_are_a_fault(text, padded, said, tmp_path):
    path = quantising.static(text.floats, tmp_path / "b.onnx", batches(padded=padded), **QDQ)
    (fault,) = faults(checked(text.model, path, budget=10))
    assert "attention/self/Add" in fault.candidate and said in fault.message


def test_a_recording_says_that_it_cannot_judge_the_logic(text, tmp_path):
    port = load(f"onnx:{text.graphs['dynamic']}")
    replayed = Gate(tmp_path, text.model, port, budget=64e6).replay(port)
    assert outcome(replayed)[0] == "different" and "--parity-live" in report(replayed)


def test_a_graph_that_computes_on_its_integers_is_judged_as_it_is(text, tmp_path):
    with editing(text.graphs["qdq"], tmp_path / "b.onnx") as graph:
        reader = nodes(graph, "DequantizeLinear")[-1]
        graph.node.append(helper.make_node("Neg", [reader.input[0]], ["negated"]))
        reader.input[0] = "negated"
    checks = checked(text.model, tmp_path / "b.onnx", budget=0)
    assert outcome(checks)[0] == "different" and "computes on the integers" in report(checks)


def test_a_graph_that_raises_only_on_integers_differs(text, tmp_path):
    with editing(text.graphs["dynamic"], tmp_path / "b.onnx") as graph:
        zero = nodes(graph, "MatMulInteger")[0].input[3]
        change(graph, zero, lambda point: np.full((1, 1, 1), point))
    assert faults(checked(text.model, tmp_path / "b.onnx", budget=0))[0].cause == "error"


class Pictures(nn.Module):
    """Its export folds each batch norm, and a static quantiser drops each activation."""

    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(3, 8, 3, bias=False), nn.Conv2d(8, 8, 3, padding=1)
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(2))
        self.activation, self.head = activation, nn.Linear(8, 10)
        for norm in self.norms:
            for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                values.data += torch.rand(8) - 0.5
        self.eval()

    def forward(self, x):
        x = nn.functional.max_pool2d(self.activation(self.norms[0](self.first(x))), 2)
        x = self.activation(x + self.norms[1](self.second(x)))
        return self.head(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def graph_of(model, example, path):
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "rows"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (example,), path, dynamo=False, **names)
    return path


def calibrated(model, folder, **options):
    pictures = np.random.default_rng(0).standard_normal((8, 4, 3, 16, 16), np.float32)
    floats = graph_of(model, torch.zeros(2, 3, 16, 16), folder / "float.onnx")
    return quantising.static(floats, folder / "b.onnx", ({"x": x} for x in pictures), **options)


@pytest.mark.parametrize("form", [QDQ, QOPERATOR], ids=["qdq", "qoperator"])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.Hardtanh()], ids=str)
def test_an_activation_that_a_range_stands_for_is_judged(activation, form, tmp_path):
    path = calibrated(Pictures(activation), tmp_path, **form, per_channel=True)
    assert not nodes(onnx.load(path).graph, "Relu", "Clip")
    checks = checked(Pictures(activation), path)
    assert outcome(checks) == SAME, report(checks)
    assert outcome(checked(Pictures(nn.LeakyReLU()), path))[0] == "different"


def test_a_relu_that_the_graph_never_had_is_missed(tmp_path):
    path = calibrated(Pictures(nn.Identity()), tmp_path, **QDQ)
    assert outcome(checked(Pictures(nn.ReLU()), path, budget=0))[0] == "different"


def test_a_range_that_clips_made_up_floats_is_a_gap_and_given_ones_a_fault(tmp_path):
    model = Pictures(nn.ReLU())
    with editing(calibrated(model, tmp_path, **QDQ), tmp_path / "c.onnx") as graph:
        node = nodes(graph, "QuantizeLinear")[0]
        change(graph, node.input[1], lambda scale: scale / 10)
    gap = f"range:{node.name}"
    assert outcome(checked(model, tmp_path / "c.onnx", budget=0)) == ("unsure", [], [gap])
    given = {"x": torch.randn(2, 3, 16, 16)}
    (fault,) = faults(checked(model, tmp_path / "c.onnx", inputs=given, budget=0))
    assert fault.candidate == node.name


class Folded(nn.Module):
    """An exporter stores the kernel that this computes, and reorders the LSTM's gates."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(8, 12, batch_first=True, bidirectional=True)
        self.kernel = nn.Parameter(torch.randn(24, 6))

    def forward(self, x):
        return self.lstm(x)[0] @ (self.kernel * 0.3 + 1)


def test_weights_that_an_exporter_has_computed_or_reordered_are_found(tmp_path):
    model, x = Folded().eval(), torch.randn(2, 5, 8)
    path = quantising.dynamic(graph_of(model, x, tmp_path / "float.onnx"), tmp_path / "b.onnx")
    checks = checked(model, path, inputs={"x": x}, budget=0)
    assert outcome(checks) == SAME and "each of 3 weights" in report(checks), report(checks)


def test_rounding_that_leaves_nothing_of_the_outputs_is_a_fault(tmp_path):
    model = nn.Sequential(nn.Linear(16, 4, bias=False)).eval()
    model[0].weight.data[:, 0] = 0
    x = torch.randn(8, 16)
    x[:, 0] = 1e5  # it sets the scale of the others, and is not read itself
    path = quantising.dynamic(graph_of(model, x, tmp_path / "float.onnx"), tmp_path / "b.onnx")
    (fault,) = faults(checked(model, path, inputs={"x": x}, budget=0))
    assert "leaves nothing of them" in fault.message


@pytest.mark.slow
def test_the_published_minilm_in_int8_is_the_same_and_a_wrong_step_is_placed(tmp_path):
    from huggingface_hub import hf_hub_download

    reference = load("hf:sentence-transformers/all-MiniLM-L6-v2")
    published = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    with editing(published, tmp_path / "a.onnx"):
        pass  # away from the folder, whose tokenizer is another matter
    checks = checked(reference, tmp_path / "a.onnx", budget=0)
    assert outcome(checks) == SAME, report(checks)
    with editing(published, tmp_path / "b.onnx") as graph:
        quantising.relu_for_gelu(graph)
    (fault,) = faults(checked(reference, tmp_path / "b.onnx", budget=0))
    assert "layer.5/intermediate" in fault.candidate


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        if x.sum() > 0:
            return self.first(x)
        return self.second(x).tanh()


def test_products_in_the_branches_of_an_if_are_unrounded_too(tmp_path):
    model, x = Branching().eval(), torch.rand(2, 5, 8)
    with warnings.catch_warnings(action="ignore"):
        floats = graph_of(torch.jit.script(model), x, tmp_path / "float.onnx")
    path = quantising.dynamic(floats, tmp_path / "b.onnx", extra_options={"EnableSubgraph": True})
    port, call = load(f"onnx:{path}"), lambda graph, x: graph(x)["y"]
    for given in x, -x:
        check = Parity().bisect(model, port, inputs=given, cand_call=call)
        assert check and "each of 2 weights" in check.quantisation[0], str(check)
    model.second.bias.data += 1e-3
    assert not Parity().bisect(model, port, inputs=-x, cand_call=call)
