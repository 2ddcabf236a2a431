"""An input or an output with no counterpart, and inputs that we had to guess."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers as tf
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from fixtures.folders import BERT_INPUTS, TEXT, bert, exported, saved, trained
from pytest_parity import Parity
from pytest_parity.backends.onnx.branches import branching
from pytest_parity.backends.onnx.graph import OnnxGraph


def logits(output):
    return output.logits


def test_an_export_that_lost_end_logits(cli, unsure, check):
    model = bert("BertForQuestionAnswering")
    port = exported("m.onnx", model, lambda out: out.start_logits, BERT_INPUTS, ["start_logits"])
    unsure([saved("a", model), port], "output:end_logits")
    check("a", port, "--json=report.json")
    report = json.loads(Path("report.json").read_text())
    (gap,) = report["tests"][0]["checks"][0]["gaps"]
    assert (report["verdict"], report["ok"]) == ("unsure", False)
    assert (gap["kind"], gap["subject"], gap["state"]) == ("output", "end_logits", "open")


def test_an_export_with_a_wrong_pooled_output_under_another_name(cli, check):
    model, names = bert(), ["last_hidden_state", "sentence_embedding"]
    port = exported("m.onnx", model, lambda out: (out[0], out[0][:, -1].relu()), BERT_INPUTS, names)
    assert check(saved("a", model), port).code == 1


def test_an_export_needs_no_pooler_that_its_library_can_leave_out(cli, check):
    port = exported("m.onnx", bert(), lambda out: out[0], BERT_INPUTS, ["last_hidden_state"])
    assert check(saved("a", bert()), port).code == 0


@pytest.mark.parametrize("kept", [1, 2])
def test_an_export_with_no_mask_or_no_segments(cli, unsure, kept):
    model = bert("BertForSequenceClassification")
    port = exported("m.onnx", model, logits, BERT_INPUTS[:kept], ["logits"])
    lost = [f"input:{name}" for name in BERT_INPUTS[kept:]]
    unsure([saved("a", model), port], *lost)
    unsure([port, "a"], *lost)


def test_positions_that_only_the_graph_needs_are_given_to_both(cli, check):
    """RoBERTa counts from 2 when it is left to itself."""
    config = tf.RobertaConfig(**TEXT, type_vocab_size=1, attn_implementation="eager")
    model = trained(tf.RobertaForMaskedLM, config)
    port = exported("m.onnx", model, logits, [*BERT_INPUTS[:2], "position_ids"], ["logits"])
    assert (result := check(saved("a", model), port, "--budget=40")).code == 0, result.said


@pytest.mark.parametrize(
    ("name", "code"), [("use_cache_branch", 0), ("is_first_mask", 2)], ids=["known", "unknown"]
)
def test_an_input_that_we_filled_in_wrongly_is_no_difference(cli, check, name, code):
    model = bert("BertForMaskedLM")
    graph = onnx.load(exported("m.onnx", model, logits, BERT_INPUTS, ["logits"]))
    graph.graph.input.append(helper.make_tensor_value_info(name, TensorProto.BOOL, [1]))
    onnx.save(graph, "m.onnx")
    assert (result := check(saved("a", model), "m.onnx")).code == code, result.said


class Net(nn.Module):
    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        self.dense, self.finish = nn.Linear(8, 4), finish

    def forward(self, x):
        return self.finish(self.dense(x))


@pytest.mark.parametrize(
    "plain",
    [
        lambda best: best.tolist(),
        lambda best: int(best.sum()),
        lambda best: [f"label {number}" for number in best.tolist()],
        lambda best: {"spans": [list(range(number)) for number in best.tolist()]},
    ],
    ids=["list", "number", "text", "ragged"],
)
def test_outputs_that_are_no_tensors_are_compared(plain):
    def model(choose):
        return Net(lambda y: (y, plain(choose(y, -1)))).eval()

    assert all(Parity().check(model(torch.argmax), model(torch.argmax)))
    verdicts = [each.verdict for each in Parity().check(model(torch.argmax), model(torch.argmin))]
    assert "different" in verdicts


def test_an_output_that_nothing_can_compare_is_a_gap():
    def model():
        return Net(lambda y: {"y": y, "law": torch.distributions.Normal(y, 1)}).eval()

    first, *_ = Parity().check(model(), model())
    assert not first and {(gap.kind, gap.subject) for gap in first.gaps} == {
        ("opaque-output", "law")
    }
    assert "--accept opaque-output:law" in str(first) and first.gaps[0].remedy
    assert all(Parity().check(model(), model(), accept="opaque-output:law"))


def test_outputs_that_are_always_zero_show_nothing():
    first, *rest = Parity().check(Net(lambda y: y * 0).eval(), Net(lambda y: y * 0).eval())
    assert "blank" in [gap.name for check in (first, *rest) for gap in check.gaps]
    assert not all((first, *rest))


def graph_with_a_branch(path, seldom):
    def tensor(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ("rows", 4))

    def branch(name, operator):
        nodes = [helper.make_node(operator, ["product"], [name])]
        return helper.make_graph(nodes, name, [], [tensor(name)])

    ways = {"then_branch": branch("yes", seldom), "else_branch": branch("no", "Tanh")}
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("ReduceMax", ["x"], ["peak"], keepdims=0),
        helper.make_node("Greater", ["peak", "far"], ["is_far"]),
        helper.make_node("If", ["is_far"], ["y"], name="choice", **ways),
    ]
    values = {"w": np.random.default_rng(0).random((4, 4), "f"), "far": np.float32(1e6)}
    stored = [numpy_helper.from_array(np.asarray(v), name) for name, v in values.items()]
    graph = helper.make_graph(nodes, "g", [tensor("x")], [tensor("y")], stored)
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)
    return path


def test_a_branch_that_no_run_takes(cli, check, unsure):
    first = graph_with_a_branch("a.onnx", "Relu")
    assert check(first, graph_with_a_branch("same.onnx", "Relu")).code == 0
    unsure([first, graph_with_a_branch("other.onnx", "Neg")], "branch:choice")


def test_two_lengths_under_one_name_may_differ(tmp_path):
    def tensor(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ("tokens",))

    def branch(name, operator):
        return helper.make_graph(
            [helper.make_node(operator, ["x"], [name])], name, [], [tensor(name)]
        )

    def choices(compared):
        ways = {"then_branch": branch("yes", "Relu"), "else_branch": branch("no", "Tanh")}
        nodes = [
            helper.make_node("Neg", ["x"], ["negated"]),
            helper.make_node("Shape", ["x"], ["queries"]),
            helper.make_node("Shape", [compared], ["keys"]),
            helper.make_node("Equal", ["queries", "keys"], ["as_many"]),
            helper.make_node("If", ["as_many"], ["y"], name="choice", **ways),
        ]
        graph = helper.make_graph(nodes, "g", [tensor("x"), tensor("memory")], [tensor("y")])
        onnx.save(helper.make_model(graph), tmp_path / "a.onnx")
        return list(branching(OnnxGraph(str(tmp_path / "a.onnx")), ""))

    assert choices("negated") == []
    assert choices("memory") == ["choice"]


def test_a_cache_that_no_output_is_known_to_fill(cli, check):
    model = trained(
        tf.GPT2LMHeadModel, tf.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50)
    )
    model.config.use_cache = False
    graph = onnx.load(exported("m.onnx", model, logits, BERT_INPUTS[:2], ["logits"]))
    past = "past_key_values.0.key", TensorProto.FLOAT, ["rows", 2, "past", 8]
    graph.graph.input.append(helper.make_tensor_value_info(*past))
    onnx.save(graph, "m.onnx")
    assert "cache" in check(saved("a", model), "m.onnx").accepts
