"""ONNX graphs, from torch's own exporters, on the real runtime."""

import copy
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization
from torch import nn
from torch.nn import functional as F

from pytest_parity import Parity, load
from pytest_parity.errors import UsageError
from pytest_parity.formats.opening import open_checkpoint
from pytest_parity.sides.models import open_model

IDS = torch.randint(0, 40, (2, 7), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))
        self.up, self.act, self.down = nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)

    def forward(self, x):
        h = self.norm(x)
        x = x + (self.query(h) @ self.key(h).transpose(1, 2) / 4).softmax(-1) @ self.value(h)
        return x + self.down(self.act(self.up(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(40, 16)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(16, 40, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        return self.head(self.blocks(self.words(ids)))


def seeded(make):
    torch.manual_seed(0)
    model = make().eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def export(model, path, x=IDS, **options):
    options = {"dynamo": False, "dynamic_axes": {"x": {0: "batch", 1: "time"}}, **options}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), path, input_names=["x"], output_names=["y"], **options)
    return load(f"onnx:{path}")


def build(path, nodes, shape=(4, 64), domains=(), **stored):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy")
    weights = [numpy_helper.from_array(np.asarray(v), name) for name, v in stored.items()]
    opsets = [helper.make_opsetid("", 17), *(helper.make_opsetid(name, 1) for name in domains)]
    graph = helper.make_graph(nodes, "graph", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return f"onnx:{path}"


def y_of(model, x):
    return model(x)["y"]


def bisect(reference, candidate, x=IDS, **more):
    return Parity().bisect(reference, candidate, inputs=x, cand_call=y_of, **more)


def events_of(model, x, replace=lambda event: None):
    events = []
    with open_model(model).intercept(lambda event: events.append(event) or replace(event)):
        return y_of(model, x), events


@pytest.fixture(scope="module")
def net():
    return seeded(Net)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("onnx")


@pytest.fixture(scope="module")
def traced(net, folder):
    return export(net, folder / "traced.onnx")


@pytest.fixture(scope="module")
def written_out(net, folder):
    """Before opset 17, a norm is nine nodes."""
    return export(net, folder / "written_out.onnx", opset_version=14)


@pytest.fixture(scope="module")
def dynamo(net, folder):
    """It keeps its weights in dynamo.onnx.data."""
    return export(net, folder / "dynamo.onnx", dynamo=True, dynamic_axes=None, verbose=False)


@pytest.fixture(params=["traced", "written_out", "dynamo"])
def exported(request):
    return request.getfixturevalue(request.param)


def test_inputs_go_by_position_or_name_and_outputs_come_by_name(net, traced):
    expected = net(IDS).detach().numpy()
    for output in traced(IDS), traced(x=IDS.numpy().astype(np.int32)), traced(IDS.tolist()):
        assert list(output) == ["y"]
        np.testing.assert_allclose(output["y"], expected, atol=1e-4)


def test_a_correct_export_passes_every_check(net, exported):
    parity = Parity()
    assert parity.stage("y", net, lambda x: exported(x)["y"], inputs=IDS), parity.report()
    assert parity.weights(net, exported), parity.report()
    assert parity.bisect(net, exported, inputs=IDS, cand_call=y_of), parity.report()


def test_the_graph_may_be_the_reference(net, traced):
    assert Parity().bisect(traced, net, inputs=IDS, ref_call=y_of)


def test_a_faint_fault_fails_the_stage_and_bisect_names_node_and_module(net, exported):
    other = copy.deepcopy(net)
    other.blocks[1].norm.eps = 1e-3
    assert not Parity().stage("y", other, lambda x: exported(x)["y"], inputs=IDS)
    check = bisect(other, exported)
    (finding,) = check.findings
    assert finding.reference == "blocks.1.norm"
    assert finding.candidate in [node.name for node in exported.graph.nodes]
    assert "the torch module blocks.1.norm" in str(check)


def test_weights_finds_a_square_matrix_that_was_transposed(net, exported):
    other = copy.deepcopy(net)
    other.blocks[0].key.weight.data = other.blocks[0].key.weight.data.T.clone()
    found = [(f.reference, f.cause) for f in Parity().weights(other, exported).findings]
    assert found == [("blocks.0.key.weight", "weight-transposed")]


def test_a_layer_that_the_exporter_cut_up_is_one_layer(exported):
    layers = [layer for layer in open_model(exported).layers() if layer.kind != "other"]
    assert [layer.kind for layer in layers] == [
        "embedding",
        *(["norm"] + ["dense"] * 5) * 2,
        "dense",
    ]
    assert [weight.role for weight in layers[2].weights] == ["weight", "bias"]
    assert layers[1].settings["epsilon"] == 1e-5
    in_gelu = [each for each in open_model(exported).layers() if each.alias == "blocks.0.act"]
    assert [layer.type for layer in in_gelu] in (["Gelu"], ["Erf"])


def test_a_replaced_value_reaches_every_later_user(net, traced):
    def zero_the_embedding(event):
        if (event.layer, event.edge) == ("/words/Gather", "out"):
            return {"0": type(event.tensors["0"]).of(np.zeros((2, 7, 16), np.float32))}

    output, events = events_of(traced, IDS, zero_the_embedding)
    expected = net.head(net.blocks(torch.zeros(2, 7, 16))).detach()
    np.testing.assert_allclose(output, expected, atol=1e-5)
    assert [(e.layer, e.edge) for e in (events[0], events[-1])] == [("", "in"), ("", "out")]
    assert events[2].serials["0"] == events[3].serials["0"]


def test_writing_a_weight_changes_the_run_until_it_is_put_back(exported):
    model, before = open_model(exported), y_of(exported, IDS)
    names = [weight.name for layer in model.layers() for weight in layer.weights]
    with model.rounded(names, "bfloat16"):
        assert 1e-3 < np.abs(y_of(exported, IDS) - before).max() < 1
    assert np.array_equal(y_of(exported, IDS), before)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_convolutions_and_recurrent_layers(kind, tmp_path):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(3, 6, 3)
            self.rnn = kind(6, 5, num_layers=2, bidirectional=True, batch_first=True)

        def forward(self, x):
            return self.rnn(F.relu(self.conv(x.transpose(1, 2))).transpose(1, 2))[0]

    model, x = seeded(Tagger), torch.randn(2, 9, 3)
    graph, parity = export(model, tmp_path / "rnn.onnx", x), Parity()
    assert parity.weights(model, graph), parity.report()
    assert parity.bisect(model, graph, inputs=x, cand_call=y_of), parity.report()


def test_a_branch_runs_as_one_step_with_the_values_around_it(tmp_path):
    def body(operator):
        result = helper.make_tensor_value_info(operator, onnx.TensorProto.FLOAT, None)
        node = helper.make_node(operator, ["h", "w"], [operator])
        return helper.make_graph([node], operator, [], [result])

    nodes = [
        helper.make_node("Relu", ["x"], ["h"]),
        helper.make_node("If", ["flag"], ["y"], then_branch=body("Mul"), else_branch=body("Add")),
    ]
    model = load(build(tmp_path / "if.onnx", nodes, flag=True, w=np.arange(64, dtype="float32")))
    x = np.ones((4, 64), np.float32)
    assert np.array_equal(events_of(model, x)[0], x * np.arange(64))
    assert "If" in open_model(model).layers()[-1].settings["opaque"]


def test_failing_only_with_graph_optimisations_is_reported_as_such(tmp_path):
    """The runtime fuses this into a LayerNorm, without looking at the exponent."""

    class FourthMoment(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Linear(64, 64), nn.LayerNorm(64)

        def forward(self, x):
            h = self.first(x)
            h = h - h.mean(-1, keepdim=True)
            h = h / torch.sqrt(h.pow(4).mean(-1, keepdim=True) + 1e-5)
            return h * self.norm.weight + self.norm.bias

    model, x = seeded(FourthMoment), torch.randn(2, 4, 64)
    check = bisect(model, export(model, tmp_path / "fused.onnx", x), x)
    assert not check
    assert "only with onnxruntime's graph optimisations on" in " ".join(str(check).split())


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": IDS.numpy()}])

    def get_next(self):
        return next(self.batches, None)


@pytest.fixture(scope="module", params=["dynamic", "static"])
def int8(request, traced, folder):
    path = folder / f"{request.param}.onnx"
    if request.param == "dynamic":
        quantization.quantize_dynamic(traced.graph.path, path, per_channel=True)
    else:
        quantization.quantize_static(
            traced.graph.path, path, Samples(), op_types_to_quantize=["MatMul"]
        )
    return load(f"onnx:{path}")


def test_an_int8_graph_passes_against_its_source_and_is_as_it_was_afterwards(net, traced, int8):
    def quantised(x):
        return int8(x)["y"]

    before = quantised(IDS)
    for exact in net, lambda x: traced(x)["y"]:
        assert Parity().stage("y", exact, quantised, inputs=IDS)
        assert not Parity().stage("y", exact, quantised, inputs=IDS, atol=1e-4)
        assert not Parity().stage("y", quantised, exact, inputs=IDS)
    assert Parity().stage("y", net, quantised, inputs=IDS, metric="cosine", atol=0.01)
    check = bisect(net, int8)
    assert check, str(check)
    assert np.array_equal(quantised(IDS), before)
    said = " ".join(check.quantisation)
    assert "is a rounding" in said and "quantising costs" in said, str(check)


def test_int8_weights_read_as_the_floats_that_they_stand_for(net, int8):
    parity = Parity()
    assert open_model(int8).layers()[0].settings["quantised"]
    assert not Parity().weights(net, int8)
    assert parity.weights(net, int8, atol=0.05), parity.report()
    assert np.median(np.abs(events_of(int8, IDS)[0] - y_of(int8, IDS))) < 1e-4


@pytest.mark.parametrize(
    ("args", "kwargs", "said"),
    [
        ((), {"xs": IDS}, "there is no input 'xs': the graph takes x; did you mean 'x'"),
        ((), {}, "the input 'x' is missing"),
        ((IDS, IDS), {}, "2 inputs were given, but the graph takes x"),
        ((IDS.float(),), {}, "'x' is float32, but the graph takes int64"),
        ((IDS[0],), {}, r"has shape \(7,\), but the graph takes \(2, 7\)"),
        ((IDS[:, :5],), {}, "the export fixed axis 1 at 7; export it as a dynamic axis"),
        ((IDS + 100,), {}, "onnxruntime failed: .*Gather node.*out of data bounds"),
    ],
)
def test_a_bad_input_gives_its_cause(dynamo, args, kwargs, said, capfd):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=said) as caught:
        dynamo(*args, **kwargs)
    assert len(str(caught.value)) < 250
    assert capfd.readouterr().err == ""


def test_a_fixed_dimension_is_a_failed_stage(net, dynamo):
    (finding,) = Parity().stage("y", net, dynamo, inputs=IDS[:, :5]).findings
    assert finding.cause == "error"
    assert "fixed axis 1 at 7" in finding.details[-1]


def test_a_missing_data_file_is_named(dynamo, folder, tmp_path):
    (path := tmp_path / "moved.onnx").write_bytes((folder / "dynamo.onnx").read_bytes())
    for read in lambda: load(f"onnx:{path}"), lambda: open_checkpoint(path):
        with pytest.raises(UsageError, match=r"weights in dynamo\.onnx\.data, which is missing"):
            read()


@pytest.mark.parametrize("domain", ["", "my.ops"])
def test_an_unsupported_operator_is_named(domain, tmp_path):
    node = helper.make_node("Swirl", ["x"], ["y"], "spin", domain=domain)
    spec = build(tmp_path / "odd.onnx", [node], domains=filter(None, [domain]))
    with pytest.raises(UsageError, match=r"Swirl \(node 'spin'\), which onnxruntime .* not have"):
        load(spec)


def test_a_file_that_is_cut_short_is_refused(traced, folder, tmp_path):
    (path := tmp_path / "cut.onnx").write_bytes((folder / "traced.onnx").read_bytes()[:9000])
    for read in lambda: load(f"onnx:{path}"), lambda: open_checkpoint(path):
        with pytest.raises(UsageError, match="cut short"):
            read()


def test_a_provider_that_is_not_there_is_refused(traced):
    with pytest.raises(UsageError, match="has no TensorrtExecutionProvider here"):
        load(f"onnx:{traced.graph.path}", providers=["TensorrtExecutionProvider"])


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8", "int64", "bool"])
@pytest.mark.parametrize("raw", [True, False])
def test_the_reader_agrees_with_onnx(dtype, raw, tmp_path):
    values = (np.arange(6).reshape(2, 3) - 2).astype(dtype)
    code = helper.np_dtype_to_tensor_dtype(values.dtype)
    tensor = helper.make_tensor("a.b", code, (2, 3), values.tobytes() if raw else values, raw)
    onnx.save(helper.make_model(helper.make_graph([], "g", [], [], [tensor])), tmp_path / "m")
    with open_checkpoint(tmp_path / "m") as checkpoint:
        np.testing.assert_array_equal(checkpoint.entries["a.b"].values(), values, strict=True)


def test_diff_compares_a_graph_with_a_state_dict_and_imports_no_framework(net, exported, tmp_path):
    script = (
        "import sys; from pytest_parity.cli import main; code = main(sys.argv[1:]);"
        "assert not {'onnx', 'onnxruntime', 'torch'} & set(sys.modules); sys.exit(code)"
    )
    weights = copy.deepcopy(net.state_dict())
    for code in 0, 1:
        weights["blocks.1.up.weight"][0, 0] += code
        torch.save(weights, tmp_path / "net.pt")
        command = [sys.executable, "-c", script, "diff", tmp_path / "net.pt", exported.graph.path]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (code, ""), done.stdout
    assert "blocks.1.up" in done.stdout


def test_a_graph_in_another_interpreter(net, traced):
    assert bisect(net, load(f"onnx:{traced.graph.path}", python=sys.executable))
