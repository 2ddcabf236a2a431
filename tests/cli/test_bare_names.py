"""A bare name runs no code that comes with the model. Each model's code here leaves a marker."""

import importlib
import json
import sys
from pathlib import Path

import gguf
import h5py
import numpy as np
import onnx
import pytest

from pytest_parity import UsageError, load
from pytest_parity.cli import main
from pytest_parity.errors import WorkerError
from pytest_parity.inputs.shipped import ShippedModel
from tests.formats import files

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning"),
]

MARKER = Path("marker")
X = np.ones((2, 4), "float32")
each_release = pytest.mark.parametrize("keras", ["keras", "tf_keras"], indirect=True)
in_keras_2 = pytest.mark.parametrize("keras", ["tf_keras"], indirect=True)
in_keras_3 = pytest.mark.parametrize("keras", ["keras"], indirect=True)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m pytest_parity` has it


@pytest.fixture
def keras(request, monkeypatch):
    library = importlib.import_module(request.param)
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1" if request.param == "tf_keras" else "0")
    return library


@pytest.fixture
def assert_refused(capsys):
    def run(name, cause):
        assert main(["check", name, name, "--budget=0"]) == 2
        refusal = capsys.readouterr().err
        assert not MARKER.exists()
        assert cause in refusal
        assert f"write keras:{Path(name).absolute()} with the option safe_mode=False" in refusal

    return run


def saved(keras, name, *layers):
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), *layers]).save(name)
    MARKER.unlink(missing_ok=True)
    return name


def with_last_layer(name, change):
    """`change` edits the config of the saved model's last layer."""

    def changed(text):
        config = json.loads(text)
        change(config["config"]["layers"][-1])
        return json.dumps(config)

    if name.endswith(".keras"):
        members = files.members_of(Path(name).read_bytes())
        files.zipped(name, members | {"config.json": changed(members["config.json"])})
    else:
        with h5py.File(name, "r+") as file:
            file.attrs["model_config"] = changed(file.attrs["model_config"])
    return name


def marking(keras):
    return keras.layers.Lambda(lambda x: (open("marker", "w").close(), x)[1], output_shape=(4,))


@each_release
@pytest.mark.parametrize("name", ["model.h5", "model.hdf5", "model.keras"])
def test_a_lambda_runs_only_when_it_is_allowed(keras, assert_refused, name):
    assert_refused(saved(keras, name, marking(keras)), "bytecode")
    load(f"keras:{name}", safe_mode=False)(X)
    assert MARKER.exists()


@in_keras_2
def test_the_command_takes_the_option_that_the_refusal_names(keras):
    spec = f"keras:{saved(keras, 'model.h5', marking(keras))}"
    options = [f"--{side}-option=safe_mode=False" for side in ("reference", "candidate")]
    assert main(["check", spec, spec, "--budget=0", *options]) == 0


@in_keras_2
def test_a_lambda_is_found_in_an_inner_model_and_under_any_name(keras, assert_refused):
    inner = keras.Sequential([keras.Input((4,)), marking(keras)])
    Path("folder").mkdir()
    Path(saved(keras, "model.h5", inner)).rename("folder/model.keras")
    assert_refused("folder/model.keras", "bytecode")
    assert main(["check", "folder", "folder"]) == 2 and not MARKER.exists()


@in_keras_3
def test_a_lambda_of_keras_2_is_refused_by_keras_3(keras, assert_refused):
    keras_2 = importlib.import_module("tf_keras")
    assert_refused(saved(keras_2, "model.h5", marking(keras_2)), "bytecode")


def function(module, name):
    return {"class_name": "function", "module": module, "config": name, "registered_name": name}


def spec_in(module):
    about = {"module": module, "spec_name": "TensorSpec", "registered_name": None}
    return {"class_name": "__typespec__", "config": [], **about}


@each_release
@pytest.mark.parametrize(
    "named",
    [
        {"class_name": "Own", "module": "beside", "config": {}, "registered_name": "Own"},
        function("beside", "own"),
        function("os", "mkdir"),
        function("builtins", "open"),
        function("builtins", "unknown") | {"registered_name": "open"},
        function("keras.utils", "get_file"),
        function("keras.src.utils.io_utils", "os.mkdir"),
        {"class_name": "get_file", "module": "keras.utils", "config": {}},
        {"class_name": "__class__", "module": "keras.utils", "config": {}},
        spec_in("beside"),
    ],
    ids=lambda named: f"{named['module']} {named['class_name']} {named['config']}",
)
def test_a_config_imports_nothing_and_names_no_other_function(keras, assert_refused, named):
    Path("beside.py").write_text("open('marker', 'w').close()")
    name = saved(keras, "model.keras")
    with_last_layer(name, lambda layer: layer["config"].update(activation=named))
    assert_refused(name, f"it names {named['module']}.")


@in_keras_2
def test_keras_2_imports_a_module_only_when_it_is_allowed(keras, assert_refused):
    Path("beside.py").write_text("open('marker', 'w').close()\ndef own(x): return x")
    name = saved(keras, "model.keras", marking(keras))

    def name_the_module(layer):
        layer["config"].update(function=function("beside", "own"), function_type="function")

    assert_refused(with_last_layer(name, name_the_module), "it names beside.own")
    load(f"keras:{name}", safe_mode=False)
    del sys.modules["beside"]
    assert MARKER.exists()


@in_keras_2
def test_a_function_of_tensorflows_must_only_compute(keras, assert_refused):
    import tensorflow as tf

    given = keras.Input((4,))
    model = keras.Model(given, tf.reshape(tf.nn.relu(given[:, :2]) * 2 + 1, (-1,)))
    model.save("model.h5")
    np.testing.assert_array_equal(load("keras:model.h5")(X), model(X))

    def write_file(layer):
        layer["config"]["function"] = "io.write_file"
        layer["inbound_nodes"] = [["_CONSTANT_VALUE", -1, "marker", {"contents": ""}]]

    assert_refused(with_last_layer("model.h5", write_file), "it calls tf.io.write_file")


@each_release
@pytest.mark.parametrize("layer", ["TFSMLayer", "TorchModuleWrapper", "TensorFlowOpLayer"])
@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_a_layer_that_wraps_a_program_is_refused(keras, assert_refused, name, layer):
    with_last_layer(saved(keras, name), lambda config: config.update(class_name=layer))
    assert_refused(name, f"it has a {layer}")


@each_release
@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_stock_layers_load_whatever_the_model_was_trained_with(keras, name):
    layers = keras.layers
    tokens = keras.Input((4,), dtype="int32")
    x = layers.Embedding(9, 4, embeddings_regularizer="l2", mask_zero=True)(tokens)
    x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(x)
    x = layers.TimeDistributed(layers.Dense(4, keras.activations.gelu))(x)
    if name.endswith(".keras"):  # Keras 3 cannot load such operations from an .h5 file
        x = (x + x)[:, 0]
    model = keras.Model(tokens, layers.LayerNormalization()(x))
    model.compile("adam", loss=lambda true, predicted: true - predicted)
    model.save(name)
    ids = np.array([[1, 2, 3, 0]])
    np.testing.assert_array_equal(load(f"keras:{name}")(ids), model(ids))
    if name.endswith(".keras"):
        with pytest.raises(UsageError, match="may run code"):
            load(f"keras:{name}", compile=True)


@in_keras_3
def test_a_lambda_of_one_of_keras_own_functions_loads(keras):
    name = saved(keras, "model.keras", keras.layers.Lambda(keras.ops.abs))
    assert np.min(load(f"keras:{name}")(X)) >= 0


@each_release
def test_a_layer_that_the_user_gives_or_registers_loads(keras):
    class Own(keras.layers.Layer):
        def call(self, x):
            return x

    name = saved(keras, "model.keras", Own())
    with pytest.raises(UsageError, match=r"\.Own, which is no layer of this Keras.*custom_objects"):
        load(f"keras:{name}")
    assert load(f"keras:{name}", custom_objects={"Own": Own})
    with keras.utils.custom_object_scope({"Own": Own}):
        assert load(f"keras:{name}")


def test_a_chat_template_in_a_gguf_file_is_sandboxed(program):
    template = "{{ lipsum.__globals__.__builtins__.open(path, 'w') }}"
    writer = gguf.GGUFWriter("model.gguf", "llama")
    writer.add_chat_template(template.replace("path", repr(str(MARKER.absolute()))))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", "a"])
    writer.add_block_count(1)
    writer.add_context_length(8)
    writer.add_embedding_length(8)
    writer.add_feed_forward_length(8)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tensor("token_embd.weight", np.ones((4, 8), "float32"))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(8, "float32"))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.ones((8, 8), "float32"))
    files.finish(writer)
    model = load("gguf:model.gguf", python=program("llama"))
    tokenizer = ShippedModel("model", model).tokenizers["tokenizer"]
    with pytest.raises(WorkerError, match="SecurityError"):
        tokenizer.apply_chat_template([], tokenize=False, add_generation_prompt=True)
    assert not MARKER.exists()


def test_an_onnx_graph_cannot_bring_its_own_operators(capsys):
    """onnxruntime loads a library of operators only when its caller names one."""
    Path("beside.py").write_text("open('marker', 'w').close()")
    model = onnx.load(path := files.onnx_graph({"w": X}, Path()))
    model.graph.node[0].CopyFrom(
        onnx.helper.make_node("PyOp", ["w"], ["w/out"], domain="beside", module="beside")
    )
    model.opset_import.add(domain="beside", version=1)
    onnx.save(model, path)
    assert main(["check", str(path), str(path)]) == 2
    assert "uses the operator beside.PyOp" in capsys.readouterr().err
    assert not MARKER.exists()
