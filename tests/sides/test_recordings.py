"""Recordings without pytest around them: what makes one stale, and what no file can make it do."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import random
import sys
import time
import types

import numpy as np
import pytest
import torch

from pytest_parity import Parity
from pytest_parity.backends import conventions
from pytest_parity.backends.tokenizers import Tokenizer
from pytest_parity.core.tensors import Tensor
from pytest_parity.errors import WorkerError
from pytest_parity.sides.models import open_model
from pytest_parity.sides.proxy import remote_function
from pytest_parity.sides.recordings import checkpoints, store
from pytest_parity.sides.recordings.keys import Describer, digest
from pytest_parity.sides.recordings.origins import function_digest
from pytest_parity.sides.recordings.recorder import Recorder
from pytest_parity.sides.recordings.replayer import Replayer
from pytest_parity.sides.recordings.scopes import REHEARSING, RecordingError, Unavailable
from pytest_parity.sides.recordings.script import Subject
from pytest_parity.sides.specs import Spec
from tests.localize import ports, test_experts, test_precision
from tests.localize.experts import Dense, Model, Stacked
from tests.sides.fuzzing import ODD_VALUES, capped, slots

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


def test_a_reference_under_autocast_replays_with_its_precision(record):
    def bisect(reference, eps=1e-5):
        return ports.bisect(reference, test_precision.mlp(eps))

    subject = record(test_precision.autocasting(), bisect)
    assert (check := bisect(Replayer(subject).model)) and not check.caveats, check
    assert ports.places(bisect(Replayer(subject).model, 1e-4)) == ["body.1"]


@pytest.mark.parametrize("half", [0, 1])
def test_a_recorded_mixture_keeps_its_ties_apart_from_faults(record, half):
    models = [test_experts.near_tie(Model(kind), 1e-2) for kind in (Dense, Stacked)]
    models[half].bfloat16()

    def bisect(reference):
        return ports.bisect(reference, models[1], test_experts.MANY)

    subject = record(models[0], bisect)
    check = bisect(Replayer(subject).model)
    assert check and test_experts.tells_of_a_tie(check) and not check.caveats, check
    models[1].norm.eps = 1e-4
    assert ports.places(check := bisect(Replayer(subject).model)) == ["norm"], check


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
        ("model.safetensors", "adapter_model.safetensors", True),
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


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).unlink() if text is None else (root / name).write_text(text)


def pointer(text):
    return f"version https://git-lfs\noid sha256:{hashlib.sha256(text.encode()).hexdigest()}\n"


INDEX = {
    "d/index.json": json.dumps({"weight_map": {"v": "s0", "w": ["s1"]}}),
    "d/s0": "",
    "d/s1": "",
}
STEPS = {"ck/step1.npy": "1", "ck/step2.npy": "2"}
TENSORFLOW = {"ckpt-1.index": "", "ckpt-1.data-00000-of-00001": "", "ckpt-10.index": ""}
LATEST = {**TENSORFLOW, "checkpoint": 'model_checkpoint_path: "ckpt-1"'}
CHUNKS = {f"ck/chunk{n}": "" for n in range(checkpoints.MAX_LABELS)} | {"ck/config.json": "{}"}
# What an option names, the files when it is recorded, those written later, and whether it is stale.
CHANGES = {
    "a shard": ("d/index.json", INDEX, {"d/s0": "new"}, True),
    "one of a list of shards": ("d/index.json", INDEX, {"d/s1": "new"}, True),
    "a shard that is not at hand": ("d/index.json", INDEX, {"d/s0": None}, False),
    "a file beside the shards": ("d/index.json", INDEX, {"d/s2": "new"}, False),
    "in a configuration": (
        "c.yaml",
        {"c.yaml": "path: w/a.pt", "w/a.pt": ""},
        {"w/a.pt": "1"},
        True,
    ),
    "a prefix": ("ckpt-1", TENSORFLOW, {"ckpt-1.data-00000-of-00001": "new"}, True),
    "a longer number": ("ckpt-1", TENSORFLOW, {"ckpt-10.index": "new"}, False),
    "a new step of a prefix": ("ckpt", TENSORFLOW, {"ckpt-11.index": ""}, True),
    "a folder of a prefix": ("run", {"run-5/w": ""}, {"run-9/w": ""}, True),
    "beside an index": ("ckpt-1.index", TENSORFLOW, {"ckpt-1.data-00000-of-00001": "1"}, True),
    "behind a pointer": ("checkpoint", LATEST, {"ckpt-1.data-00000-of-00001": "1"}, True),
    "a word that is no prefix": (
        "train",
        {"train.py": ""},
        {"train.py": "1", "train.csv": ""},
        False,
    ),
    "a glob": ("ck/*.npy", STEPS, {"ck/step3.npy": "3"}, True),
    "a newer step": ("ck", STEPS, {"ck/step3.npy": "3"}, True),
    "a newer step with no suffix": ("ck", {"ck/1/state": ""}, {"ck/2/state": ""}, True),
    "other weights": ("ck", STEPS, {"ck/best.pt": ""}, True),
    "a step taken back": ("ck", STEPS, {"ck/step2.npy": None}, True),
    "no step at hand": ("ck", STEPS, dict.fromkeys(STEPS), False),
    "logs": ("ck", STEPS, {"ck/run1.log": "", "ck/events.out.tfevents.1": ""}, False),
    "the same, not fetched": ("ck", STEPS, {"ck/step2.npy": pointer("2")}, False),
    "another, not fetched": ("ck", STEPS, {"ck/step2.npy": pointer("3")}, True),
    "fetched since": ("ck", {"ck/w.npy": pointer("2")}, {"ck/w.npy": "2"}, False),
    "in a large folder": ("ck", CHUNKS, {"ck/chunk7": "new"}, True),
    "new in a large folder": ("ck", CHUNKS, {"ck/w.npy": ""}, True),
    "a large folder's settings": ("ck", CHUNKS, {"ck/config.json": "[]"}, True),
    "data in a large folder": ("ck", CHUNKS, {"ck/clip.wav": ""}, False),
    "a folder that grew large": ("ck", {"ck/w": ""}, CHUNKS | {"ck/w": "new"}, True),
}


@pytest.mark.parametrize(("option", "before", "after", "stale"), CHANGES.values(), ids=CHANGES)
def test_the_files_behind_an_option_count(record, tmp_path, option, before, after, stale):
    write(tmp_path, before)
    subject = record(np.tanh, path=option)
    assert np.array_equal(Replayer(subject).model(X), np.tanh(X))
    write(tmp_path, after)
    assert is_stale(subject) == stale


def test_a_linked_folder_is_part_of_the_checkpoint(record, tmp_path):
    write(tmp_path, {"run/w.npy": "1", "ck/config.json": "{}"})
    (tmp_path / "ck/latest").symlink_to("../run")
    (tmp_path / "run/back").symlink_to("../ck")
    subject = record(np.tanh, path="ck")
    write(tmp_path, {"run/w.npy": "22"})
    assert is_stale(subject)


def test_a_recording_that_listed_less_still_replays(record, tmp_path):
    write(tmp_path, STEPS)
    subject = record(np.tanh, path="ck")
    content = json.loads(subject.path.read_text())
    del content["listed"], content["checkpoint"]["ck/step2.npy"]
    sign(subject, content)
    assert np.array_equal(Replayer(subject).model(X), np.tanh(X))
    write(tmp_path, {"ck/step1.npy": "new"})
    assert is_stale(subject)


def test_a_folder_too_large_to_list_is_pointed_out(record, tmp_path, monkeypatch):
    write(tmp_path, STEPS)
    subject = record(np.tanh, path="ck")
    monkeypatch.setattr(checkpoints, "MAX_FILES", 1)
    assert is_stale(subject)
    assert "ck holds over 1 files" in Recorder(subject, np.tanh, 10**6).notes[0]


def test_a_checkpoint_is_stale_for_its_last_byte_whatever_its_date(record, tmp_path):
    path = tmp_path / "model.keras"
    path.write_bytes(bytes(3 << 20))
    subject, then = record(np.tanh, spec="keras:model.keras"), path.stat()
    time.sleep(0.02)  # file times are coarse
    path.write_bytes(bytes((3 << 20) - 1) + b"1")
    os.utime(path, ns=(then.st_atime_ns, then.st_mtime_ns))  # as `cp -p` leaves it
    assert is_stale(subject)


def test_a_new_revision_in_the_hubs_cache_is_stale(record, tmp_path):
    cache = tmp_path / "cache"

    def download(name, revision):
        home = cache / f"models--org--{name}"
        for path in (home / "snapshots" / revision / "config.json", home / "refs" / "main"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(revision)

    download("name", "a" * 40)
    download("other", "a" * 40)
    subject = record(np.tanh, spec="hf:org/name", cache_dir=str(cache))
    download("other", "b" * 40)
    assert not is_stale(subject)
    download("name", "b" * 40)
    assert is_stale(subject)


@pytest.mark.parametrize("tail", ["", "print 'Python 2'"])
def test_a_named_function_is_keyed_on_the_helpers_that_it_calls(tmp_path, tail):
    def digest_with(scale):
        source = f"K = {scale}\ndef helper(x): return K * x\ndef loss(x): return helper(x)\n{tail}"
        (tmp_path / "own_losses.py").write_text(source)
        return function_digest("own_losses:loss", tmp_path)

    assert digest_with(2) == digest_with(2) != digest_with(30)


class Scaler:
    def __init__(self, by):
        self.by = by

    def loss(self, x):
        return self.by * x


def in_module(by):
    module = types.ModuleType("settings")
    module.__file__, module.by = __file__, by
    return lambda x: module.by * x


def teacher(by=1, eps=1e-5):
    layer = torch.nn.LayerNorm(4, eps)
    layer.weight.data *= by
    return lambda x: layer(x)


@pytest.mark.parametrize(
    "loss",
    [
        lambda n: Scaler(n).loss,
        lambda n: functools.partial(np.multiply, n),
        lambda n: lambda x, by=n: by * x,
        lambda n: lambda x, *, by=n: by * x,
        in_module,
        teacher,
        lambda n: teacher(eps=n),
    ],
    ids=["method", "partial", "default", "keyword", "module", "weights", "setting"],
)
def test_a_loss_is_keyed_on_a_value_wherever_it_holds_it(tmp_path, loss):
    describe = Describer(tmp_path)
    assert describe(loss(2)) == describe(loss(2)) != describe(loss(3))


def test_an_argument_that_names_a_file_stands_for_its_contents(record, tmp_path):
    path = tmp_path / "clip.wav"
    path.write_text("then")
    subject = record(os.path.getsize, lambda model: model(str(path)))
    assert Replayer(subject).model(str(path)) == 4
    path.write_text("longer now")
    with pytest.raises(RecordingError, match="gave it other values"):
        Replayer(subject).model(str(path))


def test_one_layer_is_not_answered_for_another(record):
    subject = record([np.tanh, np.exp], lambda layers: layers[0](X))
    with pytest.raises(RecordingError, match="is stale"):
        Replayer(subject).model[1](X)


def test_what_was_never_asked_or_raised_is_not_answered(record):
    def use(model):
        with pytest.raises(TypeError):
            model.loss(None)

    subject = record(Scaler(2), use)
    with pytest.raises(WorkerError, match="when it was recorded: TypeError"):
        Replayer(subject).model.loss(None)
    with pytest.raises(RecordingError, match="asks for model.by"):
        getattr(Replayer(subject).model, "by", 2)
    with pytest.raises(RecordingError, match="made with the test test, not other"):
        Replayer(dataclasses.replace(subject, test="other"))


def ask(model, question):
    """As a check does, through one of the package's own functions."""
    function = f"py:{conventions.__name__}:{question}"
    return remote_function(function, model)(model)


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2).double().eval()


def test_a_new_question_is_unavailable_and_the_rest_still_replays(record):
    reference = linear()
    replayer = Replayer(record(reference))
    model = open_model(replayer.model)
    assert model.precision() is None
    for question in (
        model.layers,
        lambda: model.read("bias"),
        lambda: ask(model.native, "versions"),
    ):
        with pytest.raises(Unavailable, match="--parity-record"):
            question()
    assert torch.equal(replayer.model(X), reference(torch.from_numpy(X)))
    assert replayer.failure is None


@pytest.mark.parametrize(
    "steps",
    [
        ["run", "run"],
        ["saved_names", "versions", "run", "run"],
        ["versions", "versions", "run", "saved_names", "run", "versions"],
        ["run", "run", "saved_names", "versions"],
    ],
    ids=["dropped", "earlier", "repeated", "later"],
)
def test_questions_may_be_asked_in_another_order_than_was_recorded(record, steps):
    def take(model, step):
        return model(X).tolist() if step == "run" else ask(model, step)

    answers = {}

    def use(model):
        for step in ("versions", "run", "saved_names", "run"):
            answers[step] = take(model, step)

    model = Replayer(record(linear(), use)).model
    assert [take(model, step) for step in steps] == [answers[step] for step in steps]


def test_only_questions_are_passed_over_and_never_a_call_of_the_tests(record):
    def use(model):
        ask(model, "versions")
        model.train()
        ask(model, "saved_names")
        model(X)

    model = Replayer(record(linear(), use)).model
    assert ask(model, "saved_names") == {"weight": "weight", "bias": "bias"}
    with pytest.raises(RecordingError, match=r"then had model.train\(\) there"):
        model(X)


def test_inputs_that_our_own_function_passes_on_are_the_tests(record):
    def stage(model, x):
        call = remote_function(f"py:{conventions.__name__}:call", model)

        def run(x):
            return call(model, {"x": x}, {"input": ("x", (), ())}, None)

        Parity().stage("x", run, run, inputs=x, atol=1e-6)

    replayer = Replayer(record(linear(), lambda model: stage(model, X)))
    with contextlib.suppress(RecordingError):
        stage(replayer.model, X + 1)
    assert "gave it other values" in str(replayer.failure)


class Letters:
    padding_side = "left"

    def __init__(self, spell=str):
        self.spell = spell

    def encode(self, text):
        return [ord(letter) for letter in self.spell(text)]

    def decode(self, ids):
        return "".join(map(chr, ids))


def test_an_unrecorded_attribute_is_absent_for_a_check_and_stale_for_the_test(record):
    replayer = Replayer(record(Letters(), lambda model: model.encode("a")))
    tokenizer = Tokenizer("reference", replayer.model)
    assert tokenizer.padding_side() is None
    assert tokenizer.encode("a") == [97]
    with pytest.raises(RecordingError, match="asks for model.padding_side"):
        getattr(replayer.model, "padding_side", None)


def test_a_tokenizer_recorded_beside_a_faulty_port_judges_any_other(record):
    def faults(model, port):
        return [finding.candidate for finding in Parity().tokenizers(model, port).findings]

    subject = record(Letters(), lambda model: faults(model, Letters(str.lower)))
    right_padded = Letters()
    right_padded.padding_side = "right"
    for port, expected in [
        (Letters(), []),
        (Letters(str.upper), ["ids"]),
        (right_padded, ["padding side"]),
    ]:
        replayer = Replayer(subject)
        assert faults(replayer.model, port) == expected
        assert replayer.failure is None


@pytest.mark.parametrize("change", ["setattr", "write"])
def test_an_answer_from_after_a_change_is_not_given_without_it(record, change):
    def use(model):
        if change == "setattr":
            model.eps = 1.0
        else:
            open_model(model).write("weight", Tensor.of(np.zeros(4, "f4")))
        model(X.astype("f4"))

    subject = record(torch.nn.LayerNorm(4), use)
    use(Replayer(subject).model)
    with pytest.raises(RecordingError, match="is stale"):
        Replayer(subject).model(X.astype("f4"))


def test_weights_and_inner_tensors_are_replayed_as_they_were_at_that_point(record):
    def use(model):
        before = open_model(model).read("running_mean").data.tolist()
        model(np.array([[1], [3]], "f4"))
        return before, open_model(model).read("running_mean").data.tolist()

    subject = record(torch.nn.BatchNorm1d(1, momentum=1), use)
    assert use(Replayer(subject).model) == ([0], [2])


def test_each_bisect_has_inner_tensors_of_its_own(record):
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()).eval()

    def use(model):
        return [Parity().bisect(model, build(), inputs=X + step).ok for step in (0, 1)]

    assert use(Replayer(record(build(), use)).model) == [True, True]
    stages = record(build(), lambda model: Parity().stage("x", model, build(), inputs=X))
    with pytest.raises(RecordingError, match="lacks the inner tensors"):
        use(Replayer(stages).model)


def test_later_writes_to_an_output_do_not_reach_the_recording(record):
    kept = np.zeros(2)

    def use(model):
        model()[0] = 1  # the test's copy
        kept[1] = 1  # the reference's own

    assert Replayer(record(lambda: kept, use)).model().tolist() == [0, 0]


def test_another_dtype_is_stale_where_the_framework_is_installed(record):
    subject = record(torch.nn.Tanh(), lambda model: model(torch.ones(2).bfloat16()))
    with pytest.raises(RecordingError, match="is stale"):
        Replayer(subject).model(np.ones(2, "f4"))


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
        ((2**60).to_bytes(8, "little"), "header declares 1,152"),
        (
            framed(b'{"a": {"dtype": "U8", "shape": [8], "data_offsets": [0, %d]}}' % 2**50),
            "is not uint8",
        ),
        (framed(b'{"a": {"data_offsets": [1, 0]}}', b"1"), "has no valid place"),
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
