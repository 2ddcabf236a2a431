"""Values that an ONNX file keeps outside the initializers of its main graph."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from onnx.helper import make_node
from onnx.numpy_helper import from_array

from pytest_parity.formats.opening import open_checkpoint

BIAS = np.arange(4, dtype="f4")


def graph(nodes=(), stored=(), **options):
    return helper.make_graph(nodes, "g", [], [], stored, **options)


def model(*nodes, stored=(), sparse=(), **options):
    whole = graph(nodes, [from_array(BIAS, "fc.bias"), *stored], sparse_initializer=sparse)
    return helper.make_model(whole, **options)


def constant(value, name="w"):
    return make_node("Constant", [], [name], value=from_array(np.asarray(value)))


def sparse(w, indices):
    parts = from_array(w[0, :2], "w"), from_array(np.array(indices))
    return helper.make_sparse_tensor(*parts, (3, 3))


def scaled(factor, name="/Constant_output_0", output="y", operator="Mul"):
    return constant(np.float32(factor), name), make_node(operator, ["x", name], [output])


def branches(then):
    other = graph([], [from_array(BIAS, "w")])
    return model(make_node("If", ["c"], ["y"], then_branch=then, else_branch=other))


def function(*nodes, **options):
    return model(functions=[helper.make_function("my", "F", [], [], nodes, [], **options)])


@pytest.fixture
def saved(tmp_path):
    def save(proto):
        onnx.save(proto, path := tmp_path / f"{len(list(tmp_path.iterdir()))}.onnx")
        return path

    return save


# The model for a matrix `w`, and the name of the difference.
PLACES = {
    "constant": (lambda w: model(constant(w)), "w"),
    "floats": (lambda w: model(make_node("Constant", [], ["w"], value_floats=w[0].tolist())), "w"),
    "sparse": (lambda w: model(sparse=[sparse(w, [0, 4])]), "w"),
    "sparse constant": (
        lambda w: model(make_node("Constant", [], ["c"], sparse_value=sparse(w, [0, 4]))),
        "c",
    ),
    "subgraph": (lambda w: branches(graph([], [from_array(w, "w")])), "y/then_branch/w"),
    "constant in a subgraph": (lambda w: branches(graph([constant(w)])), "y/then_branch/w"),
    "function": (lambda w: function(constant(w)), "my.F/w"),
    "a function's default": (
        lambda w: function(attribute_protos=[helper.make_attribute("w", from_array(w))]),
        "my.F/w",
    ),
    "scalar": (lambda w: model(*scaled(w[0, 0])), "/Constant_output_0"),
    "integers": (lambda w: model(stored=[from_array(w.argsort(None), "order")]), "order"),
    "strings": (lambda w: model(constant(w[0].astype(str).astype(object))), "w"),
    "attribute": (lambda w: model(make_node("Elu", ["x"], ["y"], alpha=float(w[0, 0]))), "y/alpha"),
    "fill": (
        lambda w: model(make_node("ConstantOfShape", ["x"], ["y"], value=from_array(w[0, :1]))),
        "y/value",
    ),
    "forest": (
        lambda w: model(
            make_node("Tree", ["x"], ["y"], domain="ai.onnx.ml", ids=w.argsort(None).tolist())
        ),
        "y/ids",
    ),
}


@pytest.mark.parametrize(("make", "name"), PLACES.values(), ids=PLACES)
def test_a_value_is_compared_wherever_it_is_kept(changed, saved, normal, make, name):
    first, second = normal(2, 4, 4).numpy()
    assert changed(saved(make(first)), saved(make(first))) == []
    assert changed(saved(make(first)), saved(make(second))) == [name]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer_equals_its_dense_form(changed, saved, normal, indices):
    w, dense = normal(1, 2).numpy(), np.zeros((3, 3), "f4")
    dense[0, 1], dense[1, 2] = w[0]
    assert not changed(saved(model(sparse=[sparse(w, indices)])), saved(model(constant(dense))))


def test_scalars_are_paired_by_their_use_whatever_they_are_called(changed, saved):
    def both(first, second, tag):
        nodes = *scaled(first, f"{tag}_1", f"{tag}_2"), *scaled(second, f"{tag}_3", "z", "Add")
        return saved(model(*nodes))

    assert changed(both(2, 3, "val"), both(2, 3, "const")) == []
    assert sorted(changed(both(2, 3, "val"), both(3, 2, "const"))) == ["val_1", "val_3"]


def test_a_float_that_only_one_graph_has_counts_but_an_axis_does_not(changed, diff, saved):
    axis = constant([1], "val_1"), make_node("Squeeze", ["x", "val_1"], ["z"])
    result = diff(saved(model(*axis)), saved(model()))
    assert not result.pair["differs"] and result.pair["constants"]["only_a"] == ["val_1"]
    assert [gap["name"] for gap in result.pair["gaps"]] == ["operators"]
    path = saved(model(*scaled(2)))
    assert changed(path, saved(model())) == ["/Constant_output_0"]
    result = diff(path, {"fc.bias": torch.from_numpy(BIAS)})
    assert result.code == 0 and "1 constant in the code of A alone, not compared" in result.out


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_buffer_that_torch_exports_as_a_constant_is_compared(changed, tmp_path):
    class Net(torch.nn.Module):
        def __init__(self, mean):
            super().__init__()
            torch.manual_seed(0)
            self.fc = torch.nn.Conv1d(4, 4, 1)
            self.register_buffer("mean", torch.full((4, 1), mean), persistent=False)

        def forward(self, x):
            return torch.nn.functional.interpolate(self.fc(x - self.mean) / 8, scale_factor=2)

    for name, mean in (("a", 1.0), ("b", 2.0)):
        torch.onnx.export(Net(mean), (torch.ones(1, 4, 2),), tmp_path / name, dynamo=False)
    assert changed(tmp_path / "a", tmp_path / "b") == ["/Constant_output_0"]
    assert changed(tmp_path / "a", dict(Net(1.0).state_dict()) | {"mean": torch.ones(4, 1)}) == []


NARROW = {
    "INT4": 4, "UINT4": 4, "INT2": 2, "UINT2": 2, "FLOAT4E2M1": 4, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6,
    "FLOAT8E4M3FNUZ": 8, "FLOAT8E5M2FNUZ": 8, "FLOAT8E8M0": 8,
}  # fmt: skip


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("raw", [True, False])
def test_every_code_of_a_narrow_dtype_has_onnxs_value(saved, dtype, raw):
    code = getattr(onnx.TensorProto, dtype)
    bits = np.arange(2 ** NARROW[dtype] + 3) % 2 ** NARROW[dtype]  # not a whole number of bytes
    values = bits.astype("u1").view(helper.tensor_dtype_to_np_dtype(code))
    tensor = from_array(values, "w") if raw else helper.make_tensor("w", code, bits.shape, values)
    expected = onnx.numpy_helper.to_array(tensor).astype("f4")
    with open_checkpoint(saved(model(stored=[tensor]))) as checkpoint:
        entry = checkpoint.entries["w"]
        np.testing.assert_array_equal(entry.values(), expected)
        np.testing.assert_array_equal(entry.spans()(3, 6), expected[3:6])


def test_a_dtype_of_the_future_is_named(diff, saved):
    path = saved(model(stored=[onnx.TensorProto(name="w", dims=[2], data_type=99)]))
    result = diff(path, path)
    assert result.code == 2 and "data type, 99, is not supported" in result.out
    assert diff(path, path, "--ignore", "w").code == 0


def test_mangled_graphs_read_or_are_refused(saved, normal, mangle):
    kinds = ("sparse", "constant in a subgraph", "a function's default", "forest", "scalar")
    mangle(*(saved(PLACES[kind][0](normal(4, 4).numpy())) for kind in kinds))
