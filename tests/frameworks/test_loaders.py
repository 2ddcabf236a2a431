"""`load`, for each scheme."""

import sys

import numpy as np
import pytest
import torch

from fixtures import wav2vec2
from pytest_parity import Parity, UsageError, load


def test_py_builds_in_eval_mode_and_leaves_the_random_state():
    state = torch.get_rng_state()
    model = load("py:torch.nn:Linear", in_features=2, out_features=3)
    assert model.weight.shape == (3, 2) and not model.training
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("spec", "options", "said"),
    [
        ("py:torch.nn", {}, "write py:package.module:function"),
        ("py:.nn:Linear", {}, "write py:package.module:function"),
        ("py:no_such_module:build", {}, "has no module 'no_such_module'"),
        ("py:torch.nn:Lineer", {}, "did you mean 'Linear'"),
        ("py:torch.nn:Linear", {}, "'in_features'.*give it as an option"),
        ("py:torch.nn:ReLU", {"in_place": True}, "did you mean 'inplace'"),
        ("py:math:pi", {}, "not a factory"),
        ("py:time:tzset", {}, "returned None"),
        ("hf:./gone", {}, "there is no folder"),
        ("keras:gone.keras", {}, "there is no file"),
        ("fairseq:gone.pt", {"arg_override": {}}, "did you mean 'arg_overrides'"),
    ],
)
def test_bad_specs(spec, options, said):
    with pytest.raises(UsageError, match=said):
        load(spec, **options)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match=r"transformers is not installed.*\[hf\] extra"):
        load("hf:distilbert/distilgpt2")


def test_without_fairseq_the_error_gives_the_command(tmp_path):
    (tmp_path / "model.pt").touch()
    with pytest.raises(UsageError, match=r"parity env \.envs/fairseq python=3\.10 fairseq"):
        load(f"fairseq:{tmp_path}/model.pt")


@pytest.fixture
def saved_gpt2(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)).eval()
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.slow
class TestHuggingFace:
    def test_a_folder_gives_the_class_in_its_config(self, saved_gpt2, tmp_path):
        model = load(f"hf:{tmp_path}", attn_implementation="eager")
        assert type(model) is type(saved_gpt2) and not model.training
        assert model.config._attn_implementation == "eager"
        assert Parity().stage("all", saved_gpt2, model, inputs=np.arange(8)[None])

    def test_a_hub_name_reports_weights_left_at_random(self):
        with pytest.warns(UserWarning, match="masked_spec_embed: left at random"):
            assert type(load(f"hf:{wav2vec2.HUB_NAME}")).__name__ == "Wav2Vec2ForCTC"

    def test_a_misspelt_option(self, saved_gpt2, tmp_path):
        with pytest.raises(UsageError, match="did you mean 'attn_implementation'"):
            load(f"hf:{tmp_path}", atn_implementation="eager")

    def test_damaged_folders(self, saved_gpt2, tmp_path):
        weights = tmp_path / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:200])
        with pytest.raises(UsageError, match="did not load"):
            load(f"hf:{tmp_path}")
        weights.unlink()
        with pytest.raises(UsageError, match="no file named"):
            load(f"hf:{tmp_path}")
        (tmp_path / "config.json").unlink()
        with pytest.raises(UsageError, match="neither a model folder"):
            load(f"hf:{tmp_path}")


@pytest.mark.slow
def test_keras(tmp_path):
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    path = tmp_path / "model.keras"
    model.save(path)
    assert Parity().stage("dense", model, load(f"keras:{path}"), inputs=np.ones((2, 4)), atol=0)
    path.write_text("not a model")
    with pytest.raises(UsageError, match="did not load"):
        load(f"keras:{path}")


@pytest.mark.slow
class TestFairseq:
    def test_arg_overrides_reach_the_model(self, program):
        model = load(
            f"fairseq:{wav2vec2.build() / 'finetuned.pt'}",
            python=program("fairseq"),
            arg_overrides={"final_dropout": 0.25},
        )
        assert model.w2v_encoder.final_dropout.p == 0.25
        assert model.training is False

    def test_a_bare_state_dict_is_refused(self, program, tmp_path):
        torch.save({"weight": torch.ones(2)}, tmp_path / "model.pt")
        with pytest.raises(UsageError, match="name a whole checkpoint"):
            load(f"fairseq:{tmp_path}/model.pt", python=program("fairseq"))
