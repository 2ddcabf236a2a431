"""`parity diff` and `weights` account for settings, files, operators and placeholders."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save_file

from pytest_parity import Parity, load


def folders(a, b, file="config.json"):
    for name, content in (("a", a), ("b", b)):
        Path(name).mkdir()
        save_file({"w": torch.ones(4, 4)}, f"{name}/model.safetensors")
        Path(name, "config.json").write_text("{}")
        if content is not None:
            Path(name, file).write_text(json.dumps(content))
    return "a", "b"


def test_a_config_that_lost_a_field(cli):
    mistral = {"model_type": "mistral"}
    result = cli("diff", *folders(mistral | {"rope_theta": 5e5, "sliding_window": 16}, mistral))
    assert result.code == 1 and "sliding_window: 16 in A, 4096 in B" in result.said
    assert cli("diff", "a", "b", *(f"--accept={name}" for name in result.accepts)).code == 0
    assert Parity().weights("a", "b").verdict == "unsure"


def test_a_field_that_only_states_its_default_is_harmless(cli):
    mistral = {"model_type": "mistral"}
    assert cli("diff", *folders(mistral | {"sliding_window": 4096}, mistral)).code == 0


@pytest.mark.parametrize(
    ("a", "b", "file", "name"),
    [
        ({"window": 3}, {}, "config.json", "setting:window"),
        ({"a": 0, "b": 1}, {"a": 1, "b": 0}, "vocab.json", "file:tokenizer"),
        ({"dropout": 0}, {"dropout": 1}, "vocab.json", "file:tokenizer"),
        ([], None, "modules.json", "lone-file:modules.json"),
    ],
)
def test_what_nothing_explains_is_a_gap(cli, a, b, file, name):
    result = cli("diff", *folders(a, b, file), "--json=diff.json")
    assert (result.code, result.accepts) == (2, [name]) and "UNSURE" in result.out
    report = json.loads(Path("diff.json").read_text())
    assert (report["verdict"], report["same"]) == ("unsure", False)
    assert cli("diff", "a", "b", "--accept", name).code == 0
    assert cli("diff", "a", "b", "--ignore", file).code == 0
    assert not Parity().weights("a", "b") and Parity().weights("a", "b", accept=name)


def test_another_way_to_generate(cli):
    pair = folders({"top_k": 50, "num_beams": 4}, {}, "generation_config.json")
    assert cli("diff", *pair).accepts == ["setting:generation_config.num_beams"]


def floats(name, shape=(1, 4)):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def graph(path, *nodes, inputs=(), shape=(1, 4)):
    stored = [numpy_helper.from_array(np.full(4, n, "f"), f"fc{n}.bias") for n in (1, 2)]
    made = helper.make_graph(nodes, "g", [floats("x", shape), *inputs], [floats("y")], stored)
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(made, ir_version=10, opset_imports=opsets), path)
    return path


def steps(operator="Add", biases=("fc1.bias", "fc2.bias"), axis=1, between="h"):
    return (
        helper.make_node(operator, ["x", biases[0]], [between]),
        helper.make_node("Softmax", [between], [f"{between}2"], axis=axis),
        helper.make_node("Mul", [f"{between}2", biases[1]], ["y"]),
    )


@pytest.mark.parametrize(
    "change", [{"operator": "Sub"}, {"biases": ("fc2.bias", "fc1.bias")}, {"axis": 0}], ids=str
)
def test_graphs_with_equal_weights_that_compute_otherwise(cli, change):
    result = cli("diff", graph("a.onnx", *steps()), graph("b.onnx", *steps(**change)))
    assert (result.code, result.accepts) == (2, ["operators"])
    assert ("Softmax at h2" in result.said) == ("axis" in change) and "Mul at" not in result.said


def test_the_names_between_a_graphs_steps_do_not_matter_but_its_input_does(cli):
    first = graph("a.onnx", *steps())
    assert cli("diff", first, graph("b.onnx", *steps(between="other"))).code == 0
    assert cli("diff", first, graph("c.onnx", *steps(), shape=("rows", 4))).code == 2


def branching(path, value=1, operator="MatMul"):
    def branch(name, value, operator):
        weight = numpy_helper.from_array(np.full((4, 4), value, "f"), f"{name}.weight")
        product = helper.make_node(operator, ["sum", weight.name], [name])
        return helper.make_graph([product], name, [], [floats(name)], [weight])

    ways = {"then_branch": branch("yes", value, operator), "else_branch": branch("no", 0, "MatMul")}
    nodes = (
        helper.make_node("Add", ["x", "fc1.bias"], ["sum"]),
        helper.make_node("If", ["flag"], ["y"], **ways),
    )
    return graph(path, *nodes, inputs=[helper.make_tensor_value_info("flag", TensorProto.BOOL, ())])


def test_what_lies_inside_a_branch(cli):
    first = branching("a.onnx")
    assert cli("diff", first, branching("b.onnx", operator="Gemm")).accepts == ["operators"]
    assert Parity().weights(load(f"onnx:{first}"), load(f"onnx:{branching('same.onnx')}"))
    check = Parity().weights(load(f"onnx:{first}"), load(f"onnx:{branching('c.onnx', value=2)}"))
    assert check.verdict == "different" and "yes.weight" in check.findings[0].candidate


@pytest.mark.parametrize("kept", [{}, {"norm.weight": torch.ones(4)}], ids=["all", "most"])
def test_files_of_empty_placeholders(cli, kept):
    """ZeRO-3 leaves these, and keeps the values elsewhere."""
    for name in "ab":
        torch.save({"module": {"fc.weight": torch.empty(0), **kept}}, f"{name}.pt")
    result = cli("diff", "a.pt", "b.pt")
    assert (result.code, result.accepts) == (2, ["placeholders"])
    assert Parity().weights("a.pt", "b.pt").verdict == "unsure"
