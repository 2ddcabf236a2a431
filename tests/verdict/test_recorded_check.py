"""A replay of `check`, with no reference at hand, finds each fault that the live check finds."""

import copy
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from torch import nn

from fixtures.folders import (
    BERT_INPUTS,
    SIZES,
    bart,
    bert,
    blind_llava,
    byte_tokenizer,
    decoder,
    edit,
    exported,
    pooling_stage,
    rewrite,
    saved,
    trained,
)
from pytest_parity import Parity, load
from pytest_parity.sides.recordings import store
from pytest_parity.sides.recordings.keys import digest
from pytest_parity.sides.recordings.recorder import Recorder
from pytest_parity.sides.recordings.replayer import Replayer
from pytest_parity.sides.recordings.scopes import REHEARSING, RecordingError
from pytest_parity.sides.recordings.script import Subject
from pytest_parity.sides.specs import Spec
from pytest_parity.verdict.policy import overall
from tests.verdict.test_optional_inputs import ignoring

UNUSED_ID = 200  # no text or probe has this token


class Gate:
    """One recorded `check`."""

    def __init__(self, root, reference, port, spec="py:absent:build", budget=64e6, **options):
        path = Path(root, "__parity__", "test_port", "test.json")
        self.subject, self.options = Subject(path, Path(root), "test", Spec.parse(spec)), options
        recorder = Recorder(self.subject, reference, int(budget))
        token = REHEARSING.set(True)
        try:
            self.checks = Parity().check(recorder.model, port, **options)
        finally:
            REHEARSING.reset(token)
        self.size, self.notes = sum(recorder.save().values()), recorder.notes

    def replay(self, port, **options):
        replayer = Replayer(self.subject)
        checks = Parity().check(replayer.model, port, **self.options | options)
        assert replayer.failure is None and not replayer.notes
        return checks


def outcome(checks):
    """The verdict, the checks that differ, and the gaps that keep it from passing."""
    gaps = sorted(gap.name for check in checks for gap in check.gaps if gap.state == "open")
    return overall(c.verdict for c in checks), [c.name for c in checks if c.differs], gaps


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A decoder's folder, loaded, and a recording that was made of a copy which is now gone."""
    root = tmp_path_factory.mktemp("gate")
    tokenizer = byte_tokenizer(
        [("z", "q")], eos_token="</s>", chat_template="{{ messages[0].content }}"
    )
    model = decoder("mistral", sliding_window=32, tie_word_embeddings=False)
    folder = saved(root / "kept", model, tokenizer)
    (folder / "labels.json").write_text('{"a": "hush-1"}')
    gone = shutil.copytree(folder, root / "gone")
    gate = Gate(root, load(f"hf:{gone}"), load(f"hf:{folder}"))
    shutil.rmtree(gone)
    return folder, load(f"hf:{folder}"), gate


def changed_weight(name, change):
    def apply(tensors):
        change(tensors[name])
        return tensors

    return lambda port: rewrite(port, apply)


def exchange_rows(table):
    table[[UNUSED_ID, UNUSED_ID + 1]] = table[[UNUSED_ID + 1, UNUSED_ID]]


def edit_tokenizer(port, part, **fields):
    content = json.loads((port / "tokenizer.json").read_text())
    edit(port / "tokenizer.json", **{part: (content[part] or {}) | fields})


EMBEDDING = "model.embed_tokens.weight"
FAULTS_IN_FILES = {
    "an epsilon": lambda port: edit(port / "config.json", rms_norm_eps=1e-2),
    "no window": lambda port: edit(port / "config.json", sliding_window=None),
    "a longer window": lambda port: edit(port / "config.json", sliding_window=40),
    "the end token": lambda port: edit(port / "generation_config.json", eos_token_id=7),
    "a layer's weight": changed_weight("model.layers.0.mlp.up_proj.weight", lambda w: w.mul_(1.01)),
    "one row of a table": changed_weight(EMBEDDING, lambda w: w[UNUSED_ID].zero_()),
    "two rows exchanged": changed_weight(EMBEDDING, exchange_rows),
    "a lost merge": lambda port: edit_tokenizer(port, "model", merges=[]),
    "a normaliser": lambda port: edit_tokenizer(port, "normalizer", type="Lowercase"),
    "the padding's side": lambda port: edit(port / "tokenizer_config.json", padding_side="left"),
    "the template": lambda port: (port / "chat_template.jinja").write_text(
        "{{ messages[0].role }}"
    ),
    "another file": lambda port: (port / "labels.json").write_text('{"a": "other"}'),
    "a lost file": lambda port: (port / "labels.json").unlink(),
    "a new stage": lambda port: pooling_stage(port, "cls_token"),
    "a lost tokenizer": lambda port: [
        (port / f"tokenizer{end}.json").unlink() for end in ("", "_config")
    ],
}


def test_the_port_that_was_recorded_is_the_same(shipped):
    folder, reference, gate = shipped
    live, replayed = Parity().check(reference, load(f"hf:{folder}")), gate.replay(reference)
    assert outcome(gate.checks) == outcome(replayed) == ("same", [], [])
    assert [check.name for check in replayed] == [check.name for check in live]
    assert replayed[1].tried == live[1].tried
    assert not any(check.caveats for check in replayed)


@pytest.mark.parametrize("fault", FAULTS_IN_FILES)
def test_a_fault_in_the_port_s_files_is_found(shipped, tmp_path, fault):
    folder, reference, gate = shipped
    FAULTS_IN_FILES[fault](port := shutil.copytree(folder, tmp_path / "port"))
    candidate = load(f"hf:{port}")
    verdict, differing, gaps = outcome(Parity().check(reference, candidate))
    replayed = outcome(gate.replay(candidate))
    assert verdict != "same" and (replayed[0], replayed[2]) == (verdict, gaps)
    # Live, a probe is also made of the rows that differ in a table.
    assert set(replayed[1]) == set(differing) or replayed[1] == ["weights"]


def test_what_changes_nothing_still_passes(shipped, tmp_path):
    folder, _, gate = shipped
    port = shutil.copytree(folder, tmp_path / "port")
    edit(port / "config.json", initializer_range=0.5, transformers_version="0.1")
    (port / "labels.json").write_bytes(b'{\r\n  "a": "hush-1"\r\n}\r\n')
    (port / "README.md").write_text("A model")
    assert outcome(gate.replay(load(f"hf:{port}", attn_implementation="eager")))[0] == "same"


def test_it_holds_no_path_and_no_file_s_contents(shipped):
    folder, _, gate = shipped
    manifest = gate.subject.path.read_text()
    assert "hush" not in manifest and str(folder.parent) not in manifest


def with_forward(model, change):
    """A port whose class changes the keywords of each call."""
    port = ignoring(model, "no such input")
    forward = type(port).forward

    def changed(self, *args, **kwargs):
        return forward(self, *args, **change(kwargs))

    changed.__wrapped__ = forward
    type(port).forward = changed
    return port


def forgetting_the_cache(kwargs):
    return {
        name: value for name, value in kwargs.items() if name not in ("cache", "past_key_values")
    }


def attending_to_padding(kwargs):
    mask = kwargs.get("attention_mask")
    return kwargs if mask is None else kwargs | {"attention_mask": torch.ones_like(mask)}


def raising(kwargs):
    raise ValueError("not written yet")


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda model: with_forward(model, forgetting_the_cache), "decode"),
        (lambda model: with_forward(model, attending_to_padding), "probe"),
        (lambda model: with_forward(model, raising), "bisect"),
        (lambda model: ignoring(model, "position_ids"), "bisect"),
    ],
    ids=["cache", "padding", "error", "optional input"],
)
def test_a_fault_in_the_port_s_code_is_found(shipped, make, name):
    _, reference, gate = shipped
    port = make(reference)
    assert outcome(gate.replay(port)) == ("different", [name], [])
    assert outcome(Parity().check(reference, port)) == ("different", [name], [])


def test_a_recording_that_was_made_with_a_faulty_port_judges_the_mended_one(tmp_path):
    reference, faulty = bart(), bart()
    faulty.model.encoder.layers[0].fc1.bias.data += 1
    gate = Gate(tmp_path, reference, faulty)
    assert outcome(gate.checks)[0] == outcome(gate.replay(faulty))[0] == "different"
    assert outcome(gate.replay(bart())) == ("same", [], [])
    masked = ignoring(bart(), "decoder_attention_mask")
    assert outcome(gate.replay(masked))[0] == "different"


def test_the_long_inputs_that_a_faulty_port_failed_count_for_the_mended_one(tmp_path):
    """The ports have code of their own, so only a run can show that the window is right."""
    reference = decoder("mistral", sliding_window=32)
    faulty = with_forward(decoder("mistral", sliding_window=None), dict)
    mended = with_forward(reference, dict)
    gate = Gate(tmp_path, reference, faulty)
    assert outcome(gate.checks)[:2] == ("different", ["probe"])
    assert outcome(gate.replay(mended)) == outcome(Parity().check(reference, mended))
    assert outcome(gate.replay(mended)) == ("same", [], [])


def test_a_tower_that_no_run_reaches_is_held_to_its_fingerprints(tmp_path):
    gate = Gate(tmp_path, blind_llava(), blind_llava(), budget=1e6)
    assert outcome(gate.replay(blind_llava())) == outcome(gate.checks) == ("same", [], [])
    port = blind_llava()
    attention = next(m for n, m in port.named_modules() if "vision" in n and hasattr(m, "q_proj"))
    attention.q_proj, attention.k_proj = attention.k_proj, attention.q_proj
    assert outcome(gate.replay(port)) == ("different", ["weights"], [])


class Lookup(nn.Module):
    def __init__(self, scale=4.0):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.scale = nn.Embedding(300, 16), nn.Linear(16, 20), scale

    def forward(self, input_ids):
        return self.head(self.table(input_ids) * self.scale)


def folded():
    port = Lookup(scale=1.0)
    port.table.weight.data *= 4
    return port


def test_a_folded_table_is_known_only_if_it_was_there_to_be_compared(tmp_path):
    assert outcome(Gate(tmp_path / "a", Lookup(), folded()).replay(folded()))[0] == "same"
    verdict, _, gaps = outcome(Gate(tmp_path / "b", Lookup(), Lookup()).replay(folded()))
    assert (verdict, gaps) == ("unsure", ["recording"])


def test_weights_that_were_renamed_since_are_paired_by_their_values(tmp_path):
    class Renamed(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.out = Lookup().table, Lookup().head

        def forward(self, input_ids):
            return self.out(self.words(input_ids) * 4)

    gate, port = Gate(tmp_path, Lookup(), Lookup()), Renamed()
    assert outcome(gate.replay(port))[0] == "same"
    port.words.weight.data[UNUSED_ID] = 0
    assert outcome(gate.replay(port))[0] != "same"


def test_a_graph_is_held_to_a_recorded_model(tmp_path):
    def graph(model, name):
        pick = lambda output: (output.last_hidden_state, output.pooler_output)  # noqa: E731
        outputs = ["last_hidden_state", "pooler_output"]
        return load(f"onnx:{exported(tmp_path / name, model, pick, BERT_INPUTS, outputs)}")

    port = graph(bert(), "right.onnx")
    gate = Gate(tmp_path, bert(), port)
    assert outcome(gate.replay(port)) == outcome(gate.checks) == ("same", [], [])
    wrong = bert()
    wrong.embeddings.word_embeddings.weight.data[UNUSED_ID] = 0
    assert outcome(gate.replay(graph(wrong, "wrong.onnx"))) == ("different", ["weights"], [])


def test_a_port_in_16_bits(tmp_path):
    port = decoder().bfloat16()
    gate = Gate(tmp_path, decoder(), port)
    assert outcome(gate.replay(port)) == outcome(gate.checks) == ("same", [], [])
    assert outcome(gate.replay(with_forward(port, attending_to_padding)))[:2] == (
        "different",
        ["probe"],
    )


def vision_folder(path):
    config = tf.ViTConfig(**SIZES, image_size=32, patch_size=8)
    processor = tf.ViTImageProcessor(size={"height": 32, "width": 32})
    return saved(path, trained(tf.ViTModel, config), processor)


def test_a_processor_is_recorded(tmp_path):
    original, port = vision_folder(tmp_path / "a"), vision_folder(tmp_path / "b")
    gate = Gate(tmp_path, load(f"hf:{original}"), load(f"hf:{port}"))
    shutil.rmtree(original)
    assert outcome(gate.replay(load(f"hf:{port}")))[0] == "same"
    edit(port / "preprocessor_config.json", image_mean=[0.4, 0.5, 0.5])
    assert outcome(gate.replay(load(f"hf:{port}")))[:2] == ("different", ["processor"])


def test_it_stays_within_its_budget(tmp_path):
    """The logits of the longest probe alone are 8 MB."""
    model = decoder("mistral", vocab_size=2000, sliding_window=600, max_position_embeddings=2000)
    gate = Gate(tmp_path, model, copy.deepcopy(model), budget=3e6)
    assert gate.size <= 3e6
    assert outcome(gate.replay(model))[0] == "same"
    port = decoder("mistral", vocab_size=2000, sliding_window=None, max_position_embeddings=2000)
    assert outcome(gate.replay(port))[:2] == ("different", ["probe"])


def test_inputs_that_do_not_fit_are_a_gap(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.AdaptiveAvgPool2d(1)).eval()
    gate = Gate(tmp_path, model, copy.deepcopy(model), budget=1e6)
    assert gate.size <= 1e6 and "raise parity_record_mb" in gate.notes[0]
    assert outcome(gate.replay(model)) == ("unsure", [], ["recording"])


def test_another_budget_tries_the_same_inputs_and_another_padding_side_is_a_gap(shipped):
    _, reference, gate = shipped
    assert gate.replay(reference, budget=400)[1].tried == gate.checks[1].tried
    assert outcome(gate.replay(reference, padding_side="left")) == ("unsure", [], ["recording"])


class Scan(nn.Module):
    """`fault` is given the logits of inputs that are longer than the first."""

    def __init__(self, fault=None):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.fault = nn.Linear(8, 3000), fault

    def forward(self, x):
        logits = self.head(x.cumsum(1).tanh())
        logits[..., 7] = -torch.inf
        if self.fault and x.shape[1] > 200:
            self.fault(logits)
        return logits


@pytest.fixture(scope="module")
def replay_probe(tmp_path_factory):
    root = tmp_path_factory.mktemp("probe")
    subject = Subject(root / "__parity__/a/b.json", root, "test", Spec.parse("py:absent:build"))
    x = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
    recorder, token = Recorder(subject, Scan(), 4_000_000), REHEARSING.set(True)
    try:
        assert Parity().probe(recorder.model, Scan(), inputs=x)
    finally:
        REHEARSING.reset(token)
    recorder.save()
    return lambda port: Parity().probe(Replayer(subject).model, port, inputs=x)


def test_a_recorded_probe_passes_a_correct_port(replay_probe):
    check = replay_probe(Scan())
    assert check and not check.caveats and len(check.tried) > 15, check


@pytest.mark.parametrize(
    "fault",
    [
        lambda logits: logits[..., 1234].add_(0.01),
        lambda logits: logits[..., 77].fill_(-1e4),
        lambda logits: logits[..., 7].fill_(-1e9),
        lambda logits: logits[0, 150, 2001].add_(1),
        lambda logits: logits[0, 150, 2001].fill_(torch.nan),
    ],
    ids=["a column", "a banned token", "another fill", "one value", "one NaN"],
)
def test_a_fault_in_values_that_no_sample_has_is_found(replay_probe, fault):
    check = replay_probe(Scan(fault))
    assert not check.ok and check.inputs.shape[1] > 200, check


FACTORY = """
import json
from pathlib import Path

import torch
import gate_layers
from gate_sizes import WIDTH

EXTRA = {}
PORT_ONLY = {}

def build():
    torch.manual_seed(json.loads((Path(__file__).parent / "gate_seed.json").read_text()))
    return gate_layers.stack(WIDTH, **EXTRA)

def port():
    return build()
"""
LAYERS = """
from torch import nn

def stack(width):
    return nn.Sequential(nn.Linear(width, 4), nn.GELU())

def unused():
    return 1
"""


@pytest.fixture
def factory(tmp_path, monkeypatch):
    files = {"gate_models": FACTORY, "gate_layers": LAYERS, "gate_sizes": "WIDTH = 8"}
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
        monkeypatch.delitem(sys.modules, name, raising=False)
    (tmp_path / "gate_seed.json").write_text("0")
    monkeypatch.syspath_prepend(tmp_path)
    spec = "py:gate_models:build"
    return Gate(tmp_path, load(spec), load(spec), spec, budget=1e6)


@pytest.mark.parametrize(
    ("module", "old", "new", "changed"),
    [
        ("gate_models.py", "(WIDTH,", "(WIDTH + 1,", "py:gate_models:build"),
        ("gate_layers.py", "GELU", "ReLU", "py:gate_layers:stack"),
        ("gate_sizes.py", "8", "9", "py:gate_sizes:WIDTH"),
        ("gate_models.py", "gate_sizes import", "other_sizes import", "py:gate_models:WIDTH"),
        ("gate_models.py", "def port", "EXTRA['a'] = 1\ndef port", "py:gate_models:EXTRA"),
        ("gate_models.py", "def port", "EXTRA.update(a=1)\ndef port", "py:gate_models:EXTRA"),
        ("gate_layers.py", "def unused", "nn.GELU = nn.ReLU\ndef unused", "what gate_layers .*"),
        ("gate_seed.json", "0", "1", "gate_seed.json"),
        ("gate_models.py", "return build()", "return build().half()", None),
        ("gate_models.py", "def port", "PORT_ONLY['a'] = 1\ndef port", None),
        ("gate_models.py", "def build():", "def build() -> object:  # new\n    'Builds it.'", None),
        ("gate_models.py", "def port", "if __name__ == '__main__':\n    EXTRA = 1\ndef port", None),
        ("gate_layers.py", "stack(width)", "stack(width: int)", None),
        ("gate_layers.py", "return 1", "return 2", None),
    ],
)
def test_it_is_stale_when_what_the_factory_uses_changes(factory, module, old, new, changed):
    file = factory.subject.root / module
    file.write_text(file.read_text().replace(old, new))
    if changed:
        with pytest.raises(RecordingError, match=f"is stale: {changed} has changed"):
            Replayer(factory.subject)
    else:
        assert not Replayer(factory.subject).notes


def test_a_factory_that_is_not_at_hand_leaves_it_fresh(factory):
    for file in factory.subject.root.glob("gate_*.py"):
        file.unlink()
    assert not Replayer(factory.subject).notes


def test_it_says_when_the_reference_s_library_has_changed(factory):
    path = factory.subject.path
    manifest = store.read_manifest(path)
    assert manifest["libraries"] == {"torch": torch.__version__}
    manifest["libraries"] = {"torch": "1.13.1", "not-installed-here": "1.0"}
    path.write_text(json.dumps({**manifest, "checksum": digest(manifest)}))
    (note,) = Replayer(factory.subject).notes
    assert f"recorded with torch 1.13.1, and {torch.__version__} is installed" in note
    assert "not-installed-here" not in note
