"""Folders that optimum's exporter wrote. A fault in any one of their graphs is found and placed."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

from fixtures import exports
from fixtures.folders import bart, bert, byte_tokenizer, decoder, edit, saved
from fixtures.graph_edits import (
    change_operator,
    change_weight,
    editing,
    rename,
)
from pytest_parity import Parity, UsageError, load
from pytest_parity.inputs.shipped import ShippedModel
from pytest_parity.sides.paths import spec_for
from tests.verdict.test_recorded_check import Gate, outcome

ENCODER, PROMPT = "encoder_model.onnx", "decoder_model.onnx"
STEP, MERGED = "decoder_with_past_model.onnx", "decoder_model_merged.onnx"
RELU = "/decoder/block.1/layer.2/DenseReluDense/act/Relu"
DENSE = "/decoder/block.1/layer.0/SelfAttention/o/MatMul"
OF_BART = "/model/decoder/layers.0/self_attn/v_proj/MatMul"
OTHER_NAMES = {
    r"^past_key_values\.(.*)": r"kv_in/\1",
    r"^present\.(\d+)\.(.*)": r"\2/new/\1",
    "^use_cache_branch$": "is_later",
    "^encoder_hidden_states$": "memory",
    "^encoder_attention_mask$": "memory_mask",
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A folder with each model as NAME, and its export as NAME-onnx."""
    root = tmp_path_factory.mktemp("exports")
    models = {
        "t5": (exports.t5(), "text2text-generation-with-past"),
        "bart": (bart(), "text2text-generation-with-past"),
        "whisper": (exports.whisper(), "automatic-speech-recognition-with-past"),
        "gpt2": (exports.gpt2(), "text-generation-with-past"),
        "llama": (decoder(), "text-generation-with-past"),
        "bert": (bert(), "feature-extraction"),
        "deberta": (exports.deberta(), "feature-extraction"),
    }
    jobs = [
        exports.job(saved(root / name, model), root / f"{name}-onnx", task)
        for name, (model, task) in models.items()
    ]
    exports.export_with_optimum(*jobs)
    return root


@pytest.fixture
def pair(exported, cli):
    """Copies a model to `a`, and its export to `b`, without some of the graphs."""

    def copy(name, without=()):
        shutil.copytree(exported / name, "a")
        shutil.copytree(exported / f"{name}-onnx", "b", ignore=lambda *_: without)
        return Path("b")

    return copy


@pytest.fixture
def places(check):
    """Asserts that `b` differs from `a`, and gives the candidate's faulty places."""

    def run(*options):
        result = check("a", "b", "--json=report.json", "-v", *options)
        assert result.code == 1, result.said
        checks = json.loads(Path("report.json").read_text())["tests"][0]["checks"]
        failed = next(each for each in checks if each["findings"])
        named = [finding["candidate"] for finding in failed["findings"]]
        assert named[0] in "".join(result.said.split()), result.said
        return [name for name in named if "/" in name]

    return run


@pytest.mark.parametrize("name", ["t5", "bart", "whisper", "gpt2", "llama", "bert"])
def test_an_export_is_the_same_as_its_model(pair, check, name):
    pair(name)
    result = check("a", "b", "--budget=12")
    assert result.code == 0 and "judged 100% of parameters" in result.said, result.said
    assert ("decode:" in result.said) == (name != "bert")


@pytest.mark.parametrize("without", [(STEP, MERGED), (PROMPT,)], ids=" ".join)
def test_a_folder_needs_only_some_of_the_decoders(pair, check, without):
    pair("bart", without)
    assert (result := check("a", "b")).code == 0, result.said


def test_an_export_as_the_reference(pair, check):
    folder = pair("bart")
    for candidate in ("a", shutil.copytree("b", "copy")):
        assert (result := check("b", candidate)).code == 0, result.said
    change_weight(folder / STEP, OF_BART)
    assert (result := check("b", "a")).code == 1 and STEP in result.said, result.said


@pytest.mark.parametrize(
    ("file", "branch", "node", "without"),
    [
        (PROMPT, None, RELU, ()),
        (STEP, None, DENSE, (MERGED,)),
        (MERGED, "no_past", DENSE, ()),
        (MERGED, "with_past", RELU, (PROMPT, STEP)),
    ],
)
def test_a_fault_in_one_graph_or_branch_is_placed(pair, places, file, branch, node, without):
    path = pair("t5", without) / file
    if node == RELU:
        change_operator(path, node, "Abs", branch)
    else:
        change_weight(path, node, branch=branch)
    graph = "/".join(filter(None, (path.stem, branch)))
    assert places() == [f"{graph}:{node}"]


@pytest.mark.parametrize(
    ("name", "file", "node"),
    [
        ("bart", ENCODER, "/layers.0/fc2/MatMul"),
        ("bart", STEP, OF_BART),
        ("whisper", STEP, "/model/decoder/layers.0/encoder_attn/q_proj/MatMul"),
    ],
)
def test_a_wrong_weight_is_placed_in_any_architecture(pair, places, name, file, node):
    change_weight(pair(name, [] if name == "bart" else [MERGED]) / file, node)
    assert places() == [f"{Path(file).stem}:{node}"]


def test_a_row_that_only_the_graph_for_steps_has_wrong(pair, check):
    def lose_a_row(table):
        table[61] = 0
        return table

    change_weight(pair("t5") / STEP, "/decoder/shared/Gather", lose_a_row)
    result = check("a", "b")
    assert result.code == 2, result.said
    assert result.accepts[0].startswith("lone-weight:decoder_with_past_model"), result.said


def test_steps_that_ignore_the_padding_of_the_source(pair, check):
    with editing(pair("bart", [MERGED]) / STEP) as graph:
        for node in graph.node:
            node.input[:] = [name.replace("encoder_attention_mask", "ones") for name in node.input]
        graph.initializer.append(numpy_helper.from_array(np.array(1), "one"))
        graph.node.insert(0, helper.make_node("Max", ["encoder_attention_mask", "one"], ["ones"]))
    result = check("a", "b")
    assert result.code == 1 and "only with 3 uneven rows" in result.said, result.said


def test_a_merged_graph_with_its_branches_exchanged(pair, check):
    with editing(pair("bart") / MERGED) as graph:
        first, second = graph.node[0].attribute
        first.name, second.name = second.name, first.name
    assert (result := check("a", "b")).code != 0, result.said


@pytest.mark.parametrize(
    ("name", "without"),
    [("t5", (MERGED,)), ("bart", (PROMPT, STEP))],
)
def test_a_cache_is_found_under_any_names_and_in_any_order(pair, check, name, without):
    for path in pair(name, without).glob("decoder*.onnx"):
        rename(path, OTHER_NAMES)
        with editing(path) as graph:
            graph.input.sort(key=lambda value: value.name, reverse=True)
    result = check("a", "b")
    assert result.code == 0 and "uneven rows" in result.said, result.said


@pytest.mark.parametrize("names", [{"^present": "present_key_values"}, OTHER_NAMES])
def test_a_fault_in_the_cache_of_one_graph_is_found_under_any_names(pair, check, names):
    """The keys that it gives for the next step are not those that it has used."""
    path = pair("gpt2") / "model.onnx"
    shutil.copy(path, "right.onnx")
    with editing(path) as graph:
        (maker,) = [node for node in graph.node if "present.1.key" in node.output]
        doubled = helper.make_node("Add", [maker.input[1]] * 2, ["doubled"])
        kept = helper.make_node("Concat", [maker.input[0], "doubled"], ["kept"], axis=-2)
        rest = [value for value in graph.output if value.name == "present.1.key"]
        graph.node.extend([doubled, kept])
        rest[0].name = "kept"
    rename(path, {r"^present\.1\.key$": "used", "^kept$": "present.1.key", **names})
    rename("right.onnx", names)
    assert (result := check("a", "right.onnx")).code == 0, result.said
    assert (result := check("a", "b")).out.startswith("DIFFERENT: decoding"), result.said


def test_keys_and_values_that_bear_each_others_names(pair, check):
    exchanged = {r"^present\.0\.key": "K", r"^present\.0\.value": "present.0.key"}
    rename(pair("llama") / "model.onnx", {**exchanged, "^K$": "present.0.value"})
    assert (result := check("a", "b")).out.startswith("DIFFERENT: decoding"), result.said


def test_a_graph_whose_use_is_not_known_is_a_gap(pair, unsure):
    folder = pair("bert")
    shutil.copy(folder / "model.onnx", folder / "model_head.onnx")
    unsure(["a", "b"], "graph:model_head.onnx")


def test_a_graph_that_is_cut_short_cannot_pass(pair, check):
    path = pair("bart") / STEP
    path.write_bytes(path.read_bytes()[:500])
    result = check("a", "b")
    assert result.code == 2 and f"{STEP} is not an ONNX model" in result.said, result.said


def test_graphs_in_a_subfolder_and_their_variants(pair, check):
    graphs = pair("bert") / "onnx"
    graphs.mkdir()
    Path("b/model.onnx").rename(graphs / "model.onnx")
    assert (result := check("a", "b")).code == 0 and "b/onnx/model.onnx" in result.said, result.said

    shutil.copy(graphs / "model.onnx", graphs / "model_quantized.onnx")
    change_weight(graphs / "model_quantized.onnx", "/encoder/layer.0/output/dense/MatMul")
    result = check("a", "b")
    assert result.code == 0, result.said
    assert "runs onnx/model.onnx, and not onnx/model_quantized.onnx" in result.said
    assert check("a", "b", "--candidate-option=variant=quantized").code == 1
    with pytest.raises(UsageError, match="no variant 'quantised'.*quantized"):
        load("onnx:b", variant="quantised")

    shutil.copy("a/model.safetensors", "b")
    assert "candidate hf:b" in check("a", "b").said


def test_every_graph_in_8_bits(pair, check):
    for path in list(pair("t5", [PROMPT, STEP]).glob("*.onnx")):
        in_8_bits = path.with_stem(f"{path.stem}_int8")
        quantize_dynamic(path, in_8_bits, extra_options={"EnableSubgraph": True})
    result = check("a", "b", "--candidate-option=variant=int8")
    assert result.code == 0 and "is a rounding of the reference's" in result.said, result.said


def test_a_branch_that_no_input_can_take(pair, check):
    """DeBERTa's scripted code asks whether its self-attention has as many keys as queries."""
    graph = onnx.load(pair("deberta") / "model.onnx").graph
    assert "If" in [node.op_type for node in graph.node]
    assert (result := check("a", "b")).code == 0, result.said


def test_a_folder_with_no_generation_settings_has_those_of_its_config(pair, check):
    (pair("llama") / "generation_config.json").unlink()
    assert (result := check("a", "b")).code == 0, result.said
    edit(Path("b/config.json"), eos_token_id=7)
    assert check("a", "b").accepts[0] == "setting:generation_config.eos_token_id"
    shutil.copy("a/config.json", "b")
    edit(Path("a/generation_config.json"), repetition_penalty=1.1, _from_model_config=False)
    result = check("a", "b")
    assert result.code == 1 and "repetition_penalty is 1.1" in result.said, result.said


def test_a_folder_needs_its_tokenizer_and_a_lone_graph_does_not(pair, check, unsure):
    pair("llama")
    saved("a", byte_tokenizer())
    unsure(["a", "b"], "lone-file:tokenizer")
    Path("b/config.json").unlink()
    assert (result := check("a", "b")).code == 0, result.said


def test_the_tokenizer_beside_the_graphs_is_compared(pair, check):
    pair("llama")
    saved("a", byte_tokenizer([("z", "q")]))
    saved("b", byte_tokenizer([("z", "q")]))
    Path("b/onnx").mkdir()
    Path("b/model.onnx").rename("b/onnx/model.onnx")
    assert (result := check("a", "b")).code == 0 and "tokenizers" in result.said, result.said
    saved("b", byte_tokenizer())
    assert (result := check("a", "b")).out.startswith("DIFFERENT: the tokenizers"), result.said


@pytest.mark.parametrize(
    ("name", "node"),
    [
        ("t5", "/block.0/layer.0/SelfAttention/k/MatMul"),
        ("whisper", "/layers.0/fc1/MatMul"),
    ],
)
def test_a_lone_encoder_is_held_to_its_models_encoder(pair, check, name, node):
    path = pair(name) / ENCODER
    result = check("a", path)
    assert result.code == 0, result.said
    assert "only the reference's encoder was compared" in result.said.partition("hf:a")[0]
    change_weight(path, node)
    assert (result := check("a", path)).code == 1 and node in result.said, result.said


def test_a_lone_decoder_is_told_to_bring_its_encoder(pair, check):
    result = check("a", pair("bart") / MERGED)
    assert result.code == 2 and "name a folder that holds the graphs of both" in result.said


def test_a_graph_for_steps_with_an_input_that_nothing_fills_is_a_gap(pair, check):
    with editing(pair("bart", [MERGED]) / STEP) as graph:
        graph.input.append(helper.make_tensor_value_info("steps_done", TensorProto.INT64, []))
    result = check("a", "b")
    assert (result.code, result.accepts) == (2, ["cache"]) and "steps_done" in result.said


def test_a_replay_finds_a_fault_in_any_graph(pair):
    """The recording is made with a port that has no graphs."""
    folder = pair("bart")
    gate = Gate(Path.cwd(), load("hf:a"), load("hf:a"))
    assert outcome(gate.replay(load("onnx:b"))) == ("same", [], [])
    change_weight(folder / STEP, OF_BART)
    assert outcome(gate.replay(load("onnx:b")))[:2] == ("different", ["decode"])
    (folder / MERGED).unlink()
    assert outcome(gate.replay(load("onnx:b")))[:2] == ("different", ["decode"])


def test_an_export_is_called_as_its_model_is_and_in_another_interpreter(pair):
    change_weight(pair("bart") / STEP, OF_BART)
    ids = np.arange(3, 9)[None]
    export = load("onnx:b", python=sys.executable)
    outputs = export(input_ids=ids, attention_mask=np.ones_like(ids), decoder_input_ids=ids[:, :2])
    assert outputs["logits"].shape == (1, 2, 50)
    assert outcome(Parity().check(load("hf:a"), export, budget=0))[:2] == ("different", ["decode"])


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["", "onnx:"])
def test_a_name_on_the_hub(tmp_path, scheme):
    spec = spec_for(f"{scheme}Xenova/all-MiniLM-L6-v2", None, {})
    graph, warnings = spec.under(tmp_path).load()
    assert graph.graph.path.endswith("onnx/model.onnx") and "model_quantized.onnx" in warnings[0]
    assert "tokenizer" in ShippedModel("candidate", graph).tokenizers
