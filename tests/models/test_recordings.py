"""Recordings without pytest around them: what makes one stale, and what no file can make it do."""

import contextlib
import hashlib
import json
import random
import sys

import numpy as np
import pytest
import torch

from pytest_parity import Parity
from pytest_parity.errors import WorkerError
from pytest_parity.models.recordings import store
from pytest_parity.models.recordings.keys import digest
from pytest_parity.models.recordings.recorder import Recorder
from pytest_parity.models.recordings.replayer import Replayer
from pytest_parity.models.recordings.scopes import REHEARSING, RecordingError
from pytest_parity.models.recordings.script import Subject
from pytest_parity.models.specs import Spec
from tests.models.fuzzing import ODD_VALUES, capped, slots

X = np.arange(4.0)


@pytest.fixture
def record(tmp_path):
    """Records what `use` asks of `model`, and gives the recording's subject."""

    def make(model, use=lambda model: model(X), spec="py:a:b", **options):
        path = tmp_path / "__parity__" / "test_port" / "test.json"
        subject = Subject(path, tmp_path, "test", Spec.parse(spec, None, options))
        recorder = Recorder(subject, model, 10**6)
        token = REHEARSING.set(True)
        try:
            use(recorder.model)
        finally:
            REHEARSING.reset(token)
        recorder.save()
        return subject

    return make


def is_stale(subject):
    try:
        Replayer(subject)
    except RecordingError as error:
        return "has changed" in str(error)
    return False


@pytest.mark.parametrize("name", ["model.onnx.data", "w" * 200])
def test_weights_beside_an_onnx_graph_are_part_of_the_checkpoint(record, tmp_path, name):
    import onnx

    def save(value):
        weight = onnx.numpy_helper.from_array(np.full(512, value, "f4"), "w")
        model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weight]))
        (tmp_path / name).unlink(missing_ok=True)
        onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location=name)
        return (tmp_path / "model.onnx").read_bytes()

    graph = save(1)
    subject = record(np.tanh, spec="onnx:model.onnx")
    assert save(1) == graph and not is_stale(subject)
    assert save(2) == graph and is_stale(subject)


@pytest.mark.parametrize(
    ("before", "written", "stale"),
    [
        ("pytorch_model.bin", "pytorch_model.bin", True),
        ("pytorch_model.bin", "config.json", True),
        ("pytorch_model.bin", "model.safetensors", True),
        ("model.safetensors", "pytorch_model.bin", False),
        ("model.safetensors", "model.onnx", False),
        ("model.safetensors", "README.md", False),
    ],
)
def test_a_folder_is_stale_if_another_model_would_load(record, tmp_path, before, written, stale):
    folder = tmp_path / "model[1]"
    folder.mkdir()
    for name in (before, "config.json", "README.md"):
        (folder / name).write_text("then")
    subject = record(np.tanh, spec="hf:model[1]")
    (folder / written).write_text("now")
    assert is_stale(subject) == stale


def replayed_without(library, subject, use):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, library, None)
        replayer = Replayer(subject)
        return use(replayer.model), replayer


@pytest.mark.slow
def test_jax_is_replayed_without_jax_though_it_narrowed_the_inputs(record):
    import flax.linen as nn

    table = np.random.default_rng(0).normal(size=(9, 64)).astype("f4")
    reference = nn.Embed(9, 64).bind({"params": {"embedding": table}})

    def check(model, ids=(1, 2, 8)):
        return Parity().stage("x", model, lambda i: table[i % 9] / 3 * 3, inputs=np.array(ids))

    subject = record(reference, check)
    agrees, replayer = replayed_without("jax", subject, check)
    assert agrees and not replayer.notes
    with pytest.raises(RecordingError, match="is stale"):
        replayed_without("jax", subject, lambda model: check(model, (1, 2, 8 + 2**32)))


def test_bfloat16_is_replayed_without_a_framework_that_has_it(record):
    reference = torch.nn.LayerNorm(64).bfloat16().eval()
    x = np.random.default_rng(0).normal(size=(8, 64)).astype("f4")

    def checks(model):
        def port(scale):
            return lambda x: scale * (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)

        return [Parity().stage("x", model, port(scale), inputs=x).ok for scale in (1, 1.2)]

    verdicts, replayer = replayed_without("torch", record(reference, checks), checks)
    assert verdicts == [True, False] and not replayer.notes


def rich(x):
    return {"y": 2 * x, "parts": (x.astype("i2"), [float("nan"), b"a", {1}]), "next": np.tanh}


def use_rich(model):
    return model(X)["next"](X)


def sign(subject, content):
    """As a faulty writer would: a checksum stops all other damage before it is parsed."""
    content.pop("checksum", None)
    subject.path.write_text(json.dumps({**content, "checksum": digest(content)}))


def with_tensor_file(subject, content, data):
    name = f"{hashlib.sha256(data).hexdigest()[:24]}.safetensors"
    (store.tensor_folder(subject.path) / name).write_bytes(data)
    sign(subject, {**content, "files": {name: len(data)}})


def framed(header, rest=b""):
    return len(header).to_bytes(8, "little") + header + rest


def test_signed_files_with_any_part_replaced_are_read_or_refused(record):
    subject = record(rich, use_rich)
    text = subject.path.read_text()
    (data,) = (path.read_bytes() for path in store.tensor_folder(subject.path).iterdir())
    end = 8 + int.from_bytes(data[:8], "little")
    chance, refusals = random.Random(0), []
    for case in range(400):
        content, header = json.loads(text), json.loads(data[8:end])
        node, key = chance.choice(slots(content if case % 4 else header))
        node[key] = chance.choice(ODD_VALUES)
        if case % 4:
            sign(subject, content)
        else:
            with_tensor_file(subject, content, framed(json.dumps(header).encode(), data[end:]))
        with capped(), contextlib.suppress(WorkerError):
            try:
                replayer = Replayer(subject)
                if callable(replayer.model):
                    replayer.model(X)
            except RecordingError as error:
                refusals.append(str(error))
    assert 100 < len(refusals) < 400 and all("--parity-record" in text for text in refusals)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ((2**60).to_bytes(8, "little"), "declares a header of 1,152"),
        (framed(b'{"a": {"data_offsets": [0, %d]}}' % 2**50), "a tensor lies outside it"),
        (framed(b'{"a": {"data_offsets": [1, 0]}}', b"1"), "a tensor lies outside it"),
        (framed(b"[" * 100_000), "is not safetensors"),
    ],
    ids=["header", "tensor", "backwards", "nesting"],
)
def test_a_tensor_file_past_a_limit_is_refused_unread(record, data, said):
    subject = record(np.tanh)
    with_tensor_file(subject, json.loads(subject.path.read_text()), data)
    with capped(), pytest.raises(RecordingError, match=said):
        Replayer(subject)


def test_a_manifest_past_a_limit_is_refused_and_never_written(record, monkeypatch):
    subject = record(np.tanh)
    content = json.loads(subject.path.read_text())
    content["answers"][0][1] = json.loads('["list",' * 70 + "1" + "]" * 70)
    sign(subject, content)
    with pytest.raises(RecordingError, match="nested over 64 deep"):
        Replayer(subject)
    with open(subject.path, "wb") as file:
        file.truncate(store.MAX_JSON_BYTES + 1)
    with capped(), pytest.raises(RecordingError, match="over the limit of 128 MiB"):
        Replayer(subject)

    monkeypatch.setattr(store, "MAX_JSON_BYTES", 5000)
    record(np.tanh)
    with pytest.raises(OSError, match="its manifest is over"):
        record(lambda x: list(range(5000)))
    assert np.array_equal(Replayer(subject).model(X), np.tanh(X))
