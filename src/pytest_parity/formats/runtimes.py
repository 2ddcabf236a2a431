"""Models for runtimes that no backend loads, each with a script that compares its outputs."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from textwrap import indent
from typing import NamedTuple


class _Recipe(NamedTuple):
    """Lines of Python. `{path}` is the model as its runtime wants it named."""

    runtime: str
    modules: str
    port: str  # they define the function `port`
    original: str = "model(x)[0]"
    x: str = "numpy.array([[5, 6, 7, 8]])  # or another input that it takes"


_CT2 = "CTranslate2"
_GENERATOR = _Recipe(
    _CT2,
    "ctranslate2",
    "runtime = ctranslate2.Generator({path})\n"
    "port = lambda x: numpy.array(runtime.forward_batch(x.tolist()))",
)
_ENCODER = _Recipe(
    _CT2,
    "ctranslate2",
    "runtime = ctranslate2.Encoder({path})\n"
    "port = lambda x: numpy.array(runtime.forward_batch(x.tolist()).last_hidden_state)",
)
_TRANSLATOR = _Recipe(
    _CT2,
    "ctranslate2, transformers",
    "runtime = ctranslate2.Translator({path})  # it shows only the scores of given tokens\n"
    "tokenizer = transformers.AutoTokenizer.from_pretrained('ORIGINAL')\n"
    "words = lambda ids: [tokenizer.convert_ids_to_tokens(ids.tolist())]\n"
    "scored = lambda ids: runtime.score_batch(words(ids), words(ids[:-1]))[0]\n"
    "port = lambda x: numpy.float32(scored(x[0]).log_probs)",
    "model(x, labels=x).logits[0].log_softmax(-1).gather(1, x.T)[:, 0]",
    "numpy.array([tokenizer.encode('A text of yours.')])",
)
_WHISPER = _Recipe(
    _CT2,
    "ctranslate2",
    "runtime = ctranslate2.models.Whisper({path})  # this compares only its encoder\n"
    "port = lambda x: numpy.array(runtime.encode(ctranslate2.StorageView.from_array(x)))",
    "model.get_encoder()(x)[0]",
    "numpy.random.rand(1, runtime.n_mels, 3000).astype('float32')",
)
_OPENVINO = _Recipe(
    "OpenVINO",
    "openvino",
    "runtime = openvino.compile_model({path}, 'CPU', dict(INFERENCE_PRECISION_HINT='f32'))\n"
    "usual = lambda x: dict(attention_mask=x * 0 + 1, token_type_ids=x * 0,\n"
    "                       position_ids=numpy.indices(x.shape)[1], beam_idx=numpy.int32([0]))\n"
    "feeds = lambda x: [usual(x).get(each.any_name, x) for each in runtime.inputs]\n"
    "port = lambda x: runtime.create_infer_request().infer(feeds(x))[0]",
)
# By the ending of the model's name.
_OF_ONE_FILE = {
    (".engine", ".plan", ".trt"): _Recipe(
        "TensorRT",
        "polygraphy.backend.trt as trt",
        "runtime = trt.TrtRunner(trt.engine_from_path({path}))\n"
        "runtime.activate()\n"
        "(name,) = runtime.get_input_metadata()\n"
        "port = lambda x: list(runtime.infer({{name: x}}).values())[0]",
    ),
    (".mlmodel", ".mlpackage"): _Recipe(
        "Core ML",
        "coremltools",
        "runtime = coremltools.models.MLModel({path})  # it predicts only on macOS\n"
        "ends = runtime.get_spec().description\n"
        "port = lambda x: runtime.predict({{ends.input[0].name: x}})[ends.output[0].name]",
    ),
    (".tflite",): _Recipe(
        "TensorFlow Lite",
        "tensorflow",
        "runtime = tensorflow.lite.Interpreter({path}).get_signature_runner()\n"
        "(name,) = runtime.get_input_details()\n"
        "port = lambda x: list(runtime(**{{name: x}}).values())[0]",
    ),
}
# The file starts with the class of its spec. On the hub, only the names are at hand.
_CT2_KINDS = {
    r"DecoderSpec": _GENERATOR,
    r"EncoderSpec": _ENCODER,
    r"(?i)whisper": _WHISPER,
    r"TransformerSpec|(shared|source)_vocabulary": _TRANSLATOR,
}
_CT2_VOCABULARY = re.compile(r"(\w+_)?vocabulary\.(json|txt)")
_HEAD_BYTES = 64


def other_runtime(name: str, files: Sequence[str] | None) -> str | None:
    """What a model is for and how to compare it, if that is known. `files` are a folder's."""
    recipe, path = _of_file(name) if files is None else _of_folder(name, files)
    if recipe is None:
        return None
    script = (
        f"import numpy, pytest_parity, {recipe.modules}\n"
        "model = pytest_parity.load('hf:ORIGINAL')\n"
        f"{recipe.port.format(path=repr(path))}\n"
        f"original = lambda x: {recipe.original}\n"
        f"x = {recipe.x}\n"
        "print(pytest_parity.Parity().stage('port', original, port, inputs=x))"
    )
    where = "" if os.path.exists(name) else "download it, and "
    return (
        f"it is a model for {recipe.runtime}, which is not loaded here; {where}compare its outputs "
        f"with this script, where ORIGINAL is the model that it came from:\n\n"
        + indent(script, " " * 4)
    )


def _of_file(path: str) -> tuple[_Recipe | None, str]:
    """It may need others beside it."""
    folder, name = os.path.split(path)
    stem = os.path.splitext(name)[0]
    if name == "model.bin":
        beside = filter(_CT2_VOCABULARY.fullmatch, os.listdir(folder or os.curdir))
        return _of_folder(folder or os.curdir, [name, *beside])
    has_weights = os.path.exists(os.path.join(folder, f"{stem}.bin"))
    if name.endswith(".xml") and has_weights:
        return _OPENVINO, path
    return _by_ending(name), path


def _of_folder(folder: str, files: Sequence[str]) -> tuple[_Recipe | None, str]:
    if recipe := _by_ending(folder.rstrip("/")):  # a package of Core ML's is a folder
        return recipe, folder
    if "model.bin" in files and any(map(_CT2_VOCABULARY.fullmatch, files)):
        return _of_ctranslate2(folder, files), folder
    for file in sorted(files, key=len):
        if file.endswith(".xml") and f"{file.removesuffix('.xml')}.bin" in files:
            return _OPENVINO, os.path.join(folder, file)
        outermost = file.partition("/")[0]
        if recipe := _by_ending(outermost):
            return recipe, os.path.join(folder, outermost)
    return None, folder


def _by_ending(name: str) -> _Recipe | None:
    return next((recipe for ends, recipe in _OF_ONE_FILE.items() if name.endswith(ends)), None)


def _of_ctranslate2(folder: str, files: Sequence[str]) -> _Recipe:
    signs, path = " ".join([folder, *files]), os.path.join(folder, "model.bin")
    if os.path.isfile(path):
        with open(path, "rb") as file:
            signs = file.read(_HEAD_BYTES).decode(errors="replace")
    return next((kind for sign, kind in _CT2_KINDS.items() if re.search(sign, signs)), _GENERATOR)
