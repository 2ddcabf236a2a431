"""The onnx extra."""

import inspect

import onnx
import pytest
import torch

from pytest_parity import UsageError, load
from pytest_parity.cli import main
from tests.bounds.ported import WRONG_EPSILON, X, assert_told_apart, original
from tests.localize.ports import scaled

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def export(model, path):
    has_two_exporters = "dynamo" in inspect.signature(torch.onnx.export).parameters
    how = {"dynamo": False} if has_two_exporters else {}
    torch.onnx.export(model, (torch.tensor(X),), str(path), output_names=["y"], **how)
    return str(path)


def test_an_export_passes_and_a_fault_is_placed(tmp_path):
    right = export(original(), tmp_path / "right.onnx")
    wrong = export(original(WRONG_EPSILON), tmp_path / "wrong.onnx")
    assert_told_apart(load(f"onnx:{right}"), load(f"onnx:{wrong}"))


def test_graphs_are_compared_as_files(tmp_path):
    same = export(original(), tmp_path / "same.onnx")
    other = export(scaled(original(), "2"), tmp_path / "other.onnx")
    assert (main(["diff", same, same]), main(["diff", same, other])) == (0, 1)


def test_external_data_is_read_from_the_graphs_folder_alone(tmp_path):
    path = export(original(), tmp_path / "m.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="data", size_threshold=0)
    assert load(f"onnx:{path}")(X)["y"] == pytest.approx(original()(torch.tensor(X)).data, abs=1e-5)
    graph = onnx.load(path, load_external_data=False)
    for tensor in graph.graph.initializer:
        tensor.external_data[0].value = "../data"
    (tmp_path / "inner").mkdir()
    (inner := tmp_path / "inner" / "m.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(UsageError, match="outside its folder"):
        load(f"onnx:{inner}")
