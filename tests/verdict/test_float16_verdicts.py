"""What `check` says of graphs from onnxruntime's float16 converter."""

import numpy as np
import onnx
import pytest
import transformers as tf
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from fixtures.folders import BERT_INPUTS, bert, decoder, exported, trained
from fixtures.quantising import editing, nodes, relu_for_gelu
from pytest_parity import load
from tests.verdict.test_quantised_graphs import SAME, checked, faults, report
from tests.verdict.test_recorded_check import outcome

NORM = ["Pow", "ReduceMean", "Add", "Sqrt", "Div"]


def graph_of(model, path, inputs=BERT_INPUTS):
    return exported(path, model, lambda made: made[0], inputs, ["last_hidden_state"])


def halved(source, path, **options):
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True, **options), path)
    return path


def test_an_overflow_is_named_at_its_node_and_the_remedy_works(tmp_path):
    """T5 has embeddings over 256, whose squares its norm takes."""
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    model = trained(tf.T5EncoderModel, tf.T5Config(vocab_size=270, **sizes))
    model.shared.weight.data[:, 3] *= 600
    floats = graph_of(model, tmp_path / "float.onnx", BERT_INPUTS[:2])
    checks = checked(model, halved(floats, tmp_path / "b.onnx"), budget=0)
    first = faults(checks)[0]
    assert (first.cause, first.confirmed) == ("non-finite", True)
    assert "block.0/layer.0/layer_norm" in first.candidate
    assert first.message.startswith("pow (b.onnx:") and "overflows float16" in first.message
    assert "the outputs may not show it on a CPU" in report(checks)

    # This converter casts to float16 and back between two nodes that it leaves in float32.
    first = faults(checked(model, halved(floats, tmp_path / "c.onnx", op_block_list=NORM)))[0]
    assert first.cause == "non-finite" and first.message.startswith("the cast (c.onnx:")

    mended = OnnxModel(onnx.load(floats))
    mended.convert_float_to_float16(False, keep_io_types=True, op_block_list=NORM)
    mended.save_model_to_file(str(tmp_path / "d.onnx"))
    checks = checked(model, tmp_path / "d.onnx", budget=0)
    assert outcome(checks) == SAME, report(checks)


def test_a_wrong_epsilon_is_not_taken_for_a_scale(tmp_path):
    """Every row of the embeddings has one length, so it scales them all alike."""

    def model(epsilon):
        llama = decoder(rms_norm_eps=epsilon).model
        table = llama.embed_tokens.weight.data
        table *= 0.1 / table.square().mean(-1, keepdim=True).sqrt()
        return llama

    floats = graph_of(model(1e-4), tmp_path / "float.onnx", BERT_INPUTS[:2])
    first = faults(checked(model(1e-6), halved(floats, tmp_path / "b.onnx"), budget=0))[0]
    assert (first.cause, first.confirmed) == ("norm-epsilon", True), first


def test_coarse_angles_are_not_taken_for_a_step_that_is_left_out(tmp_path):
    """The reference's cosine times 1 mends the graph's, but so does that cosine alone."""
    model = decoder(max_position_embeddings=2048).model
    floats = graph_of(model, tmp_path / "float.onnx", BERT_INPUTS[:2])
    inputs = {"input_ids": np.arange(500)[None] % 200}
    checks = checked(model, halved(floats, tmp_path / "b.onnx"), inputs=inputs, budget=0)
    assert "rotary_emb" in faults(checks)[0].candidate, report(checks)
    assert "lacks the reference's" not in report(checks)


def test_a_fault_is_placed_in_a_graph_whose_nodes_are_not_sorted(tmp_path):
    model = bert()
    with editing(graph_of(model, tmp_path / "a.onnx"), tmp_path / "b.onnx") as graph:
        relu_for_gelu(graph)
        (early,) = nodes(graph, "Softmax")
        graph.node.append(early)
        graph.node.remove(early)
    for path in tmp_path / "b.onnx", halved(tmp_path / "b.onnx", tmp_path / "c.onnx"):
        (fault,) = faults(checked(model, path, budget=0))
        assert "layer.0/intermediate" in fault.candidate and fault.cause == "activation"


@pytest.mark.slow
def test_the_published_minilm_in_float16_is_the_same(tmp_path):
    from huggingface_hub import hf_hub_download

    path = halved(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), tmp_path / "b.onnx"
    )
    checks = checked(load("hf:sentence-transformers/all-MiniLM-L6-v2"), path, budget=0)
    assert outcome(checks) == SAME, report(checks)
