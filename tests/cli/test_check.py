"""`parity check`, on each library's own models and files."""

import json
import re
import shutil
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from fixtures.fairseq_ports import FAIRSEQ, save_pairs
from pytest_parity import Parity, UsageError, transfer
from pytest_parity.cli import main

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
TEXT = SIZES | {"vocab_size": 200, "num_attention_heads": 4}
DECODER = TEXT | {"num_key_value_heads": 2}
VISION = SIZES | {"num_attention_heads": 4, "image_size": 16, "patch_size": 8}
QUICK = "--budget=12"


@pytest.fixture
def check(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*args):
        capsys.readouterr()
        code = main(["check", *map(str, args)])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, text=" ".join(out.split()))

    return run


def build(kind, **config):
    torch.manual_seed(0)
    model = getattr(transformers, kind)
    return model(model.config_class(**config)).eval()


def saved(name, kind="MistralForCausalLM", **config):
    build(kind, **(DECODER | config if kind == "MistralForCausalLM" else config)).save_pretrained(
        name
    )
    return name


def edited(folder, name, weight=None, **config):
    """A copy with other settings, or with a change to one weight."""
    shutil.copytree(folder, name)
    file = Path(name, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    if weight:
        tensors = load_file(f"{name}/model.safetensors")
        tensors[next(key for key in tensors if key.endswith(weight))][1] *= 1.5
        save_file(tensors, f"{name}/model.safetensors", {"format": "pt"})
    return name


def test_a_correct_port_passes_every_check(check):
    saved("a")
    eager = "--candidate-option=attn_implementation=eager"
    result = check("a", "hf:a", eager, "--json=r.json", "--html=r.html")
    assert result.code == 0 and result.out.startswith("SAME: 4 checks pass\n"), result.out
    (test,) = json.loads(Path("r.json").read_text())["tests"]
    assert [each["kind"] for each in test["checks"]] == ["bisect", "probe", "decode", "weights"]
    assert "4 of 4 checks in agreement" in Path("r.html").read_text()


def test_a_port_in_bfloat16_passes_with_its_rounded_weights(check):
    result = check(saved("a"), "a", "--candidate-option=dtype=bfloat16", QUICK)
    assert result.code == 0 and "  weights  " in result.out, result.out


def test_a_hidden_setting_is_found_and_its_input_can_be_run_again(check):
    pair = saved("a", sliding_window=40), saved("b", sliding_window=None)
    result = check(*pair, "--save-inputs=found.npz")
    assert result.code == 1 and result.out.startswith("DIFFERENT")
    assert "agrees up to 40 tokens, differs from 41" in result.out.splitlines()[0]
    assert "set sliding_window=40" in result.out
    assert check(*pair, "--inputs=found.npz", "--budget=0").out.startswith("DIFFERENT: 1 fault, in")
    assert "the configs differ in sliding_window" in check(*pair, "--budget=0").text


def test_a_fault_in_the_cache_alone_is_found():
    reference, candidate = (build("MistralForCausalLM", **DECODER) for _ in range(2))

    def from_zero(module, args, kwargs):
        return args, kwargs | {"position_ids": torch.arange(kwargs["input_ids"].shape[1])[None]}

    candidate.register_forward_pre_hook(from_zero, with_kwargs=True)
    checks = Parity().check(reference, candidate, budget=0)
    assert [(each.kind, each.findings[0].cause) for each in checks if not each] == [
        ("decode", "cache")
    ]


@pytest.mark.parametrize(
    ("kind", "config", "change"),
    [
        ("BertForMaskedLM", TEXT, {"hidden_act": "gelu_new"}),
        ("ViTForImageClassification", VISION, {"layer_norm_eps": 1e-3}),
        ("CLIPModel", {"text_config": TEXT, "vision_config": VISION}, {"weight": "fc1.weight"}),
        ("T5ForConditionalGeneration", {"d_model": 16, "num_layers": 1, "vocab_size": 99},
         {"weight": "wo.weight"}),
        ("WhisperForConditionalGeneration",
         {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 8},
         {"activation_function": "relu"}),
    ],
)  # fmt: skip
def test_each_kind_of_model(check, kind, config, change):
    result = check(saved("a", kind, **config), "a", QUICK)
    assert result.code == 0, result.out + result.err
    result = check("a", edited("a", "b", **change), QUICK)
    assert re.match(r"DIFFERENT: \d+ faults?, in ", result.out)


def test_a_weight_that_no_run_reaches_fails(check):
    no_token = 999  # so that no input can hold a picture
    config = {"text_config": DECODER | {"model_type": "llama"}, "image_token_index": no_token}
    saved("a", "LlavaForConditionalGeneration", vision_config=VISION, **config)
    result = check("a", edited("a", "b", weight="linear_1.weight"), "--budget=0")
    assert result.code == 1 and "the weights differ" in result.out.splitlines()[0]


def test_a_folded_scale_is_no_fault():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4), nn.Linear(4, 4)).eval()
    candidate = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4), nn.Linear(4, 4)).eval()
    candidate.load_state_dict(reference.state_dict())
    for weight, factor in (
        (candidate[0].weight, 2),
        (candidate[0].bias, 2),
        (candidate[2].weight, 0.5),
    ):
        weight.data *= factor
    checks = Parity().check(reference, candidate)
    assert all(checks) and "what they compute agrees" in checks[-1].caveats[0]


def test_a_model_that_samples_is_given_a_seed(check):
    sizes = {f"decoder_{name}": size for name, size in SIZES.items()}
    saved("a", "ViTMAEForPreTraining", **VISION, **sizes, decoder_num_attention_heads=4)
    assert check("a", "a", "--budget=0").code == 0


@pytest.mark.slow
def test_text_goes_through_the_tokenizers_which_are_compared(check):
    for name, lower in (("a", True), ("b", False)):
        saved(name, "BertModel", **TEXT | {"vocab_size": 30522})
        hub = "distilbert/distilbert-base-uncased"
        transformers.AutoTokenizer.from_pretrained(hub, do_lower_case=lower).save_pretrained(name)
    result = check("a", "b", "--budget=0")
    assert result.code == 1 and "the tokenizers differ" in result.out.splitlines()[0]
    Path("lines.txt").write_bytes("\ufeffcaf\u00e9 au lait\r\n\r\nno\r\n".encode())
    result = check("a", "a", "--inputs=lines.txt", "--budget=0")
    assert result.code == 0 and "input_ids (2, 6)" in result.text and "masked" in result.text


def test_a_picture_goes_through_the_processors_which_are_compared(check):
    for name, mean in (("a", 0.5), ("b", 0.4)):
        saved(name, "ViTModel", **VISION)
        transformers.ViTImageProcessor(size=16, image_mean=[mean] * 3).save_pretrained(name)
    result = check("a", "b", "--budget=0", "-v")
    assert result.code == 1 and "image_processor.image_mean" in result.out.splitlines()[0]
    assert "a picture through the reference's processor" in result.text


def export(model, example, file, axes):
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["x"], "dynamic_axes": {"x": axes}}
        torch.onnx.export(model, (example,), file, dynamo=False, **names)


@pytest.mark.slow
def test_keras_against_onnx_with_channels_on_the_other_side(check):
    import keras

    for name, activation in (("a", "relu"), ("b", "elu")):
        keras.utils.set_random_seed(0)
        layers = keras.layers.Conv2D(8, 3, activation=activation), keras.layers.Conv2D(4, 3)
        (model := keras.Sequential([keras.Input((10, 12, 3)), *layers])).save(f"{name}.keras")
    port = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)).eval()
    transfer(model, port)
    export(port, torch.zeros(1, 3, 10, 12), "a.onnx", {0: "rows"})
    assert (result := check("a.keras", "a.onnx")).code == 0, result.out
    assert "the reference computes ReLU, the candidate ELU" in check("a.onnx", "b.keras").text


def test_a_graph_with_a_fixed_length_differs(check):
    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = build("BertForMaskedLM", **TEXT, attn_implementation="eager")

        def forward(self, ids):
            return self.model(ids).logits

    saved("a", "BertForMaskedLM", **TEXT)
    Path("export").mkdir()
    export(Logits().eval(), torch.ones(1, 9).long(), "export/free.onnx", {0: "rows", 1: "length"})
    export(Logits().eval(), torch.ones(1, 9).long(), "fixed.onnx", {0: "rows"})
    ids_alone = "--accept=input:attention_mask", "--accept=input:token_type_ids"
    assert (result := check("a", "export", *ids_alone)).code == 0, result.out
    result = check("a", "fixed.onnx")
    assert result.code == 1 and "export it as a dynamic axis" in result.text


@pytest.mark.slow
class TestDiffusers:
    @staticmethod
    def unet(**changes):
        import diffusers

        torch.manual_seed(0)
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        sizes = {"block_out_channels": [8], "norm_num_groups": 4, "layers_per_block": 1}
        return diffusers.UNet2DModel(sample_size=8, **blocks, **sizes, **changes)

    def test_a_model(self, check):
        self.unet().save_pretrained("a")
        self.unet(freq_shift=1).save_pretrained("b")
        assert check("a", "a", QUICK).code == 0
        assert "set freq_shift=0 in the candidate's config" in check("a", "b").text

    def test_a_pipeline(self, check):
        import diffusers

        for name, end in (("a", 0.02), ("b", 0.012)):
            scheduler = diffusers.DDPMScheduler(beta_end=end)
            diffusers.DDPMPipeline(self.unet(), scheduler).save_pretrained(name)
        assert (result := check("a", "a")).code == 0, result.out + result.err
        result = check("a", "b")
        assert result.code == 1 and "scheduler.beta_end (0.02 against 0.012)" in result.text
        index = Path("b/model_index.json")
        index.write_text(index.read_text().replace('"diffusers"', '"own"', 1))
        Path("b/scheduler/own.py").write_text("open('ran', 'w')")
        assert "--trust-remote-code" in check("a", "b").err and not Path("ran").exists()


@pytest.mark.slow
class TestFairseq:
    @pytest.fixture(scope="class")
    @staticmethod
    def pairs(tmp_path_factory):
        save_pairs(
            folder := tmp_path_factory.mktemp("pairs"), ["wav2vec2", "roberta", "translation"]
        )
        return folder

    @pytest.mark.parametrize(
        ("kind", "change", "place"),
        [
            ("wav2vec2", {"do_stable_layer_norm": False}, "encoder"),
            ("roberta", {"num_attention_heads": 8}, "roberta.encoder.layer.0.attention"),
            ("translation", {"scale_embedding": False}, "model.encoder"),
        ],
    )
    def test_a_port_passes_and_a_planted_fault_is_placed(self, check, pairs, kind, change, place):
        reference = f"fairseq:{pairs}/{kind}/model.pt", f"--reference-python={FAIRSEQ}"
        if kind != "translation":  # which is an example
            result = check(*reference, f"hf:{pairs}/{kind}/port", "--budget=24")
            assert result.code == 0 and "judged 100%" in result.text, result.out
        result = check(*reference, edited(pairs / kind / "port", "faulty", **change), "-v")
        assert result.code == 1, result.out
        assert re.search(r"^  place +(.*)", result.out, re.MULTILINE)[1].startswith(place)
        assert f"set {next(iter(change))}=" in result.text

    def test_its_bookkeeping_buffers_do_not_fail_a_file(self, pairs):
        folder = pairs / "translation"
        check = Parity().weights(folder / "model.pt", folder / "port", ignore="*positions.weight")
        assert check, check


class TestTheWrittenTest:
    @pytest.mark.parametrize(("window", "code"), [(8, 0), (None, 1)])
    def test_gives_the_same_verdict_from_another_folder(self, check, monkeypatch, window, code):
        odd = saved('it\'s "b" {x}', sliding_window=window)
        Path("in.json").write_text(json.dumps({"input_ids": [list(range(3, 15))]}))
        flags = "--inputs=in.json", "--budget=0", f"--write-test=tests/test_gate{code}.py"
        assert check(saved("a", sliding_window=8), odd, *flags).code == code
        monkeypatch.chdir("tests")
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
        flags = "--parity --import-mode=importlib -p pytest_parity.plugin -p no:unraisableexception"
        assert pytest.main(flags.split()) == code

    def test_never_replaces_a_file_of_the_users(self, check):
        Path("test_mine.py").write_text("mine")
        result = check(saved("a"), "a", "--write-test=test_mine.py")
        assert result.code == 2 and Path("test_mine.py").read_text() == "mine"


class TestBadInput:
    @pytest.mark.parametrize(
        ("args", "said"),
        [
            (["./gone"], "there is no file or folder ./gone"),
            (["empty"], "empty is no model that can be run"),
            (["a/model.safetensors"], "`parity diff` compares files of weights"),
            (["model.pt"], "if you trust it, write fairseq:model.pt"),
            (["tf:a"], "unknown scheme"),
            (["a", "--inputs=gone.npz"], "cannot read the inputs in gone.npz (No such file"),
            (["a", "--inputs=other.npz"], "there is no input 'pixels'"),
            (["a", "--inputs=large.npy"], "the reference refuses the inputs"),
            (["a", "--candidate-option=dtype"], "takes NAME=VALUE"),
            (["a", "--json=r", "--html=r"], "is named twice"),
            (["a", "--candidate-python=./nowhere"], "there is no Python interpreter"),
        ],
    )
    def test_gives_the_cause_and_exits_2(self, check, args, said):
        Path("empty").mkdir()
        Path("model.pt").write_bytes(b"")
        np.savez("other.npz", input_ids=np.ones((1, 4), int), pixels=np.ones((1, 3, 4, 4)))
        np.save("large.npy", np.full((1, 4), 10**6))
        result = check(saved("a"), *args)
        assert (result.code, result.out) == (2, "") and said in result.err, result.err
        assert "Traceback" not in result.err

    @pytest.mark.parametrize(
        ("kind", "config"), [("ViTModel", VISION), ("BertForSequenceClassification", TEXT)]
    )
    def test_models_for_different_tasks(self, check, kind, config):
        result = check(saved("a", "BertForMaskedLM", **TEXT), saved("b", kind, **config))
        assert result.code == 2 and "different tasks" in result.err

    def test_inputs_that_cannot_be_inferred(self):
        with pytest.raises(
            UsageError, match="neither model declares what 'input' holds; give --in"
        ):
            Parity().check(nn.Tanh(), nn.Tanh())

    def test_no_pickle_is_opened_unasked(self, check):
        Path(saved("a"), "model.safetensors").unlink()
        torch.save(build("MistralForCausalLM", **DECODER).state_dict(), "a/pytorch_model.bin")
        assert "write hf:a" in check("a", "a").err
        assert check("hf:a", "hf:a", "--budget=0").code == 0

    def test_no_code_of_the_repository_runs_unasked(self, check):
        own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        edited(saved("a"), "b", model_type="own", auto_map=own)
        Path("b/own.py").write_text("open('ran', 'w')")
        result = check("a", "b")
        assert result.code == 2 and "--trust-remote-code" in result.err
        assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (["_CHECKPOINT_METADATA", "manifest.ocdbt"], "an Orbax checkpoint"),
        (["flax_model.msgpack"], "Flax's msgpack"),
        (["ckpt-1.index", "ckpt-1.data-00000-of-00001"], "a TensorFlow checkpoint"),
        (["saved_model.pb"], "a TensorFlow SavedModel"),
    ],
)
@pytest.mark.parametrize("command", ["check", "diff"])
def test_a_format_that_is_not_read_is_named(tmp_path, capsys, command, files, said):
    for name in files:
        (tmp_path / name).write_bytes(b"\x08\x01\xff\x00" * 8)
    for path in (str(tmp_path), str(tmp_path / files[-1])):
        assert main([command, path, path]) == 2
        assert said in capsys.readouterr().err
