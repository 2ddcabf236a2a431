"""An ONNX graph runs on the providers that were asked for, with the data that lies beside it."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail

from pytest_parity import Parity, UsageError, load
from pytest_parity.backends.onnx.model import OnnxModel

CPU, CUDA, AZURE = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Azure"))
X = np.random.default_rng(0).normal(size=(2, 32)).astype("float32")
W = np.random.default_rng(1).normal(size=(32, 32)).astype("float32")


def save(folder, weight=W):
    """y = relu(x @ w) * 3, with the 3 inside an If, and every tensor in the file m.data."""

    def floats(name, shape=None):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    def branch(name):
        gain = numpy_helper.from_array(np.full(32, 3, "float32"), f"{name}.gain")
        node = helper.make_node("Mul", ["r", gain.name], [name])
        return helper.make_graph([node], name, [], [floats(name)], [gain])

    nodes = [
        helper.make_node("MatMul", ["x", "fc.weight"], ["h"], "fc"),
        helper.make_node("Relu", ["h"], ["r"], "act"),
        helper.make_node("If", ["flag"], ["y"], then_branch=branch("a"), else_branch=branch("b")),
    ]
    values = {"fc.weight": weight, "flag": np.array(True)}
    stored = [numpy_helper.from_array(value, name) for name, value in values.items()]
    graph = helper.make_graph(nodes, "g", [floats("x", X.shape)], [floats("y", X.shape)], stored)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    folder.mkdir(exist_ok=True)
    path = folder / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=100)
    return path


def link(path, layout):
    """Move the files to a store under other names, and leave links to them."""
    store = path.parent.with_name(f"{path.parent.name}-store")
    places = {
        "the hub's cache": {"m.onnx": "1f", "m.data": "2e"},
        "hard": {"m.data": "2e"},
    }
    for name, place in places[layout].items():
        file, blob = path.with_name(name), store / place
        blob.parent.mkdir(parents=True, exist_ok=True)
        file.rename(blob)
        file.hardlink_to(blob) if layout == "hard" else file.symlink_to(f"../{store.name}/{place}")
    return path


@pytest.mark.parametrize("layout", ["the hub's cache", "hard"])
def test_external_data_behind_a_link(tmp_path, layout):
    plain = load(f"onnx:{save(tmp_path / 'plain')}")
    same = load(f"onnx:{link(save(tmp_path / 'same'), layout)}")
    other = load(f"onnx:{link(save(tmp_path / 'other', W * 1.01), layout)}")
    np.testing.assert_allclose(same(X)["y"], 3 * np.maximum(X @ W, 0), atol=1e-4)
    parity = Parity()
    assert parity.weights(plain, same) and parity.bisect(same, plain, inputs=X), parity.report()
    assert [f.candidate for f in parity.bisect(plain, other, inputs=X).findings] == ["fc"]


def test_a_link_that_leads_nowhere_is_named(tmp_path):
    path = link(save(tmp_path / "model"), "the hub's cache")
    path.with_name("m.data").resolve().unlink()
    with pytest.raises(UsageError, match=r"m\.data, which is a link that leads nowhere"):
        load(f"onnx:{path}")


def test_data_that_is_named_outside_the_folder_is_not_read(tmp_path):
    model = onnx.load(save(tmp_path), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../m.data"
    inner = save(tmp_path / "inner")
    inner.write_bytes(model.SerializeToString())
    with pytest.raises(UsageError, match="outside its folder"):
        load(f"onnx:{inner}")


# The CPU wheel treats CUDA as the GPU wheel does without CUDA's libraries: it goes on without it.
without_cuda = pytest.mark.filterwarnings("ignore:Specified provider")


@without_cuda
@pytest.mark.parametrize("providers", [[CUDA], [CUDA, CPU], [(CUDA, {"device_id": 0})]])
def test_a_provider_that_does_not_start_is_an_error(tmp_path, providers):
    with pytest.raises(UsageError, match=f"{CUDA} did not start .*would run on {CPU}"):
        OnnxModel(str(save(tmp_path)), providers)


@without_cuda
def test_so_is_one_that_raises_as_it_starts(tmp_path, capsys):
    rivals = ["TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider"]
    with pytest.raises(UsageError, match="did not start .*Cannot enable both"):
        OnnxModel(str(save(tmp_path)), rivals)
    assert "Falling back" not in capsys.readouterr().out


@without_cuda
def test_and_one_that_does_not_start_for_the_sessions_of_a_bisect(tmp_path):
    reference, candidate = (load(f"onnx:{save(tmp_path / name)}") for name in "ab")
    candidate._runtime.providers = [CUDA]
    with pytest.raises(UsageError, match=f"{CUDA} did not start"):
        Parity().bisect(reference, candidate, inputs=X)


def test_a_provider_that_fails_in_a_run_is_not_replaced(tmp_path):
    class Failing:
        """Only an accelerator fails so. What onnxruntime does about it is its own code."""

        def __getattr__(self, name):
            return getattr(inner, name)

        def run(self, *args):
            raise EPFail("the device is lost")

    model = load(f"onnx:{save(tmp_path)}")
    session = model._runtime._whole
    inner, session._sess = session._sess, Failing()
    with pytest.raises(RuntimeError, match="the device is lost"):
        model(X)


def test_a_provider_that_starts_and_takes_no_node(tmp_path):
    spec = f"onnx:{save(tmp_path)}"
    with pytest.raises(UsageError, match=f"{AZURE} takes none of its nodes, so it runs on {CPU}"):
        load(spec, providers=[AZURE])
    with pytest.warns(UserWarning, match=f"{AZURE} takes none of its nodes"):
        load(spec, providers=[[AZURE, {}], CPU])  # a pair as JSON gives it


@pytest.mark.parametrize("providers", [[], None, [3], {CPU: {}}, [(CPU, "fast")]])
def test_providers_that_name_none(tmp_path, providers):
    with pytest.raises(UsageError, match="names no provider; give a list"):
        load(f"onnx:{save(tmp_path)}", providers=providers)
