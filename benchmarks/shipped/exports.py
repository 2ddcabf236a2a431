"""optimum's exports, and a graph on the hub."""

from benchmarks.shipped.pair import Fault, ShippedPair
from fixtures.exports import export_with_optimum, job
from fixtures.graph_edits import change_operator, change_weight


def exported(name, task):
    def candidate(folder):
        if not folder.exists():
            export_with_optimum(job(name, folder, task))
        return str(folder)

    return candidate


def wrong_weight(file, node, branch=None):
    def plant(folder):
        change_weight(folder / file, node, lambda values: values * 1.01, branch)

    return Fault(f"a weight in {file} {branch or ''}".strip(), node, plant)


def wrong_operator(file, node, operator):
    def plant(folder):
        change_operator(folder / file, node, operator)

    return Fault(f"{operator} in {file}", node, plant)


T5, WHISPER = "google-t5/t5-small", "openai/whisper-tiny"
PAIRS = {
    "t5": ShippedPair(
        T5,
        exported(T5, "text2text-generation-with-past"),
        (
            wrong_operator("encoder_model.onnx", "/block.3/layer.1/DenseReluDense/act/Relu", "Abs"),
            wrong_weight(
                "decoder_model_merged.onnx",
                "/decoder/block.4/layer.1/EncDecAttention/o/MatMul",
                "with_past",
            ),
        ),
    ),
    "whisper": ShippedPair(
        WHISPER,
        exported(WHISPER, "automatic-speech-recognition-with-past"),
        (
            wrong_weight("encoder_model.onnx", "/layers.2/fc1/MatMul"),
            wrong_weight(
                "decoder_model_merged.onnx",
                "/model/decoder/layers.1/self_attn/v_proj/MatMul",
                "no_past",
            ),
        ),
    ),
    "minilm": ShippedPair(
        "sentence-transformers/all-MiniLM-L6-v2",
        lambda folder: "Xenova/all-MiniLM-L6-v2",
        (wrong_weight("onnx/model.onnx", "/encoder/layer.3/attention/self/key/MatMul"),),
    ),
}
