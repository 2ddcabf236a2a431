"""The input that `check` makes from what two models declare."""

import pytest
from onnx import TensorProto, helper, save
from torch import nn

from pytest_parity import Parity, UsageError
from pytest_parity.cli import main


def summing_graph(path, inputs):
    """It sums each of its inputs, which are given as (name, dtype, shape)."""
    nodes, tables = [], []
    for name, _, _ in inputs:
        if name == "input_ids":  # its table declares the vocabulary
            tables.append(helper.make_tensor("table", TensorProto.FLOAT, [20, 2], range(40)))
            nodes.append(helper.make_node("Gather", ["table", name], [f"{name}_f"]))
        else:
            nodes.append(helper.make_node("Cast", [name], [f"{name}_f"], to=TensorProto.FLOAT))
        nodes.append(helper.make_node("ReduceSum", [f"{name}_f"], [f"{name}_sum"], keepdims=0))
    nodes.append(helper.make_node("Sum", [f"{name}_sum" for name, _, _ in inputs], ["y"]))
    declared = [helper.make_tensor_value_info(*slot) for slot in inputs]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, [])
    graph = helper.make_graph(nodes, "sums", declared, [output], tables)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return str(path)


TIMESTEP = "timestep", TensorProto.FLOAT, ["batch"]
STATES = "hidden_states", TensorProto.FLOAT, ["batch", 7, 4]
MASK = "attention_mask", TensorProto.INT64, ["batch", 7]


def test_a_mask_takes_its_shape_from_the_first_input_with_positions(tmp_path, capsys):
    graph = summing_graph(tmp_path / "model.onnx", [TIMESTEP, STATES, MASK])
    assert main(["check", graph, graph, "--budget=0"]) == 0, capsys.readouterr()
    assert "attention_mask (2, 7)" in " ".join(capsys.readouterr().out.split())


def test_a_mask_follows_the_tokens_though_an_image_comes_first(tmp_path, capsys):
    image = "pixel_values", TensorProto.FLOAT, ["batch", 3, 8, 8]
    tokens = "input_ids", TensorProto.INT64, ["batch", 7]
    graph = summing_graph(tmp_path / "model.onnx", [image, tokens, MASK])
    assert main(["check", graph, graph, "--budget=0"]) == 0, capsys.readouterr()
    assert "attention_mask (2, 7)" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("inputs", [[MASK], [TIMESTEP, MASK]])
def test_a_mask_with_no_such_input_must_be_given(tmp_path, capsys, inputs):
    graph = summing_graph(tmp_path / "model.onnx", inputs)
    assert main(["check", graph, graph]) == 2
    assert "no other input shows the shape of 'attention_mask'" in capsys.readouterr().err


def test_an_empty_list_of_texts_is_refused():
    with pytest.raises(UsageError, match="inputs= is an empty list"):
        Parity().check(nn.Linear(4, 2), nn.Linear(4, 2), inputs=[])
