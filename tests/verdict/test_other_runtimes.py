"""A model for a runtime that no backend loads is named as that, with a script that compares it."""

from pathlib import Path
from textwrap import dedent

import pytest

from fixtures.folders import bert, saved
from pytest_parity import UsageError
from pytest_parity.sides.paths import spec_for


def folder_with(files):
    for name, content in files.items():
        Path("b", name).parent.mkdir(parents=True, exist_ok=True)
        Path("b", name).write_bytes(content)


def refusal_of(name):
    """Its sentence, and its script."""
    with pytest.raises(UsageError) as refused:
        spec_for(name, None, {})
    sentence, _, script = str(refused.value).partition(":\n\n")
    return sentence, dedent(script)


def of_ctranslate2(spec, vocabulary="vocabulary.json"):
    return {"model.bin": b"\x06\0\0\0\x17\0" + spec + b"\0", vocabulary: b"[]"}


@pytest.mark.parametrize(
    ("files", "runtime", "call"),
    [
        (of_ctranslate2(b"TransformerDecoderSpec"), "CTranslate2", "Generator('b')"),
        (of_ctranslate2(b"TransformerEncoderSpec"), "CTranslate2", "Encoder('b')"),
        (of_ctranslate2(b"WhisperSpec", "vocabulary.txt"), "CTranslate2", "Whisper('b')"),
        (of_ctranslate2(b"TransformerSpec", "shared_vocabulary.json"), "CTranslate2", "Translator"),
        ({"openvino_model.xml": b"", "openvino_model.bin": b""}, "OpenVINO", "openvino_model.xml"),
        ({"rank0.engine": b""}, "TensorRT", "'b/rank0.engine'"),
        ({"m.mlpackage/Data/model.mlmodel": b""}, "Core ML", "'b/m.mlpackage'"),
        ({"m.tflite": b""}, "TensorFlow Lite", "'b/m.tflite'"),
    ],
)
def test_its_folder_and_its_file_are_not_called_pickles(cli, files, runtime, call):
    folder_with({**files, "config.json": b"{}"})
    model_file = f"b/{next(iter(files)).partition('/')[0]}"
    for name in ("b", model_file):
        sentence, script = refusal_of(name)
        assert f"a model for {runtime}" in sentence and "unpickling" not in sentence
        assert call in script and compile(script, "recipe", "exec")
    result = cli("check", "b", "b")
    assert result.code == 2 and f"a model for {runtime}" in result.said


def test_a_copy_beside_a_model_that_loads_does_not_count(cli):
    folder_with({"openvino/openvino_model.xml": b"", "openvino/openvino_model.bin": b""})
    assert spec_for(str(saved("b", bert())), None, {}).scheme == "hf"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_the_script_for_tensorflow_lite_runs(cli, capsys):
    import tensorflow as tf

    model = bert()
    table = model.embeddings.word_embeddings.weight.detach().numpy()
    module = tf.Module()
    module.run = tf.function(lambda ids: tf.gather(table, ids))
    traced = module.run.get_concrete_function(tf.TensorSpec([None, None], tf.int64))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], module)
    folder_with({"m.tflite": converter.convert()})
    script = refusal_of("b")[1].replace("ORIGINAL", str(saved("a", model)))
    exec(script, {})
    assert "parity: 'port' diverges" in capsys.readouterr().out
    exec(script.replace("model(x)[0]", "model.get_input_embeddings()(x)"), {})
    assert "parity: 1 stage agrees" in capsys.readouterr().out
