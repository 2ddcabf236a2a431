"""`load`, for each scheme."""

import json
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


OWN_CODE = """
import transformers

class {name}(transformers.LlamaForCausalLM):
    def __init__(self, config, **ignored):
        config._attn_implementation = "eager"
        super().__init__(config)

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits * 2
        return output
"""
OWN_CONFIG = """
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

Own.config_class = OwnConfig
"""
SIZES = {
    "vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
    "num_attention_heads": 2,
}  # fmt: skip


def amend(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **settings}))
    return f"hf:{folder}"


def ship(folder, name, more="", **settings):
    """Give a checkpoint code of its own, which doubles the logits."""
    (folder / "own.py").write_text(OWN_CODE.format(name=name) + more)
    return amend(folder, **{"auto_map": {"AutoModelForCausalLM": f"own.{name}"}, **settings})


def logits(model):
    return model(torch.arange(6)[None]).logits.detach()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:hf")
class TestTheClassThatRuns:
    @pytest.fixture
    def llama(self, tmp_path, monkeypatch):
        from transformers import LlamaConfig, LlamaForCausalLM

        # transformers copies a checkpoint's code here, and imports it as a package.
        modules = tmp_path / "modules"
        monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
        monkeypatch.setattr(sys, "path", list(sys.path))
        model = LlamaForCausalLM(LlamaConfig(**SIZES)).eval()
        model.save_pretrained(tmp_path)
        yield model
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]

    @pytest.mark.parametrize(
        ("own", "named"),
        [
            ("LlamaForCausalLM", ["LlamaForCausalLM"]),
            ("Own", ["LlamaForCausalLM"]),
            ("Own", ["Own"]),
            ("Own", None),
        ],
    )
    def test_trust_remote_code_loads_the_checkpoints_own(self, llama, tmp_path, own, named):
        model = load(ship(tmp_path, own, architectures=named), trust_remote_code=True)
        torch.testing.assert_close(logits(model), 2 * logits(llama))

    def test_without_it_the_built_in_one_runs_and_a_warning_says_so(self, llama, tmp_path):
        spec = ship(tmp_path, "LlamaForCausalLM")
        original, port = load(spec, trust_remote_code=True), load(spec, trust_remote_code=False)
        assert type(port) is type(llama)
        assert not Parity().compare("logits", logits(original), logits(port))
        with pytest.warns(UserWarning, match="has code of its own, but transformers' Llama"):
            assert type(load(spec)) is type(llama)

    def test_among_several_of_its_own_none_is_guessed(self, llama, tmp_path):
        classes = {"AutoModelForCausalLM": "own.Own", "AutoModelForMaskedLM": "own.Other"}
        spec = ship(tmp_path, "Own", auto_map=classes, architectures=None)
        with pytest.raises(UsageError, match="has Other, Own, .* the option architectures="):
            load(spec, trust_remote_code=True)
        assert type(load(spec, trust_remote_code=True, architectures=["Own"])).__name__ == "Own"

    def test_a_registered_port_does_not_stand_in_for_it(self, llama, tmp_path, monkeypatch):
        from transformers import AutoModelForCausalLM

        classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
        spec = ship(tmp_path, "Own", OWN_CONFIG, auto_map=classes, model_type="own")
        with pytest.raises(UsageError, match="give the option trust_remote_code=True"):
            load(spec, trust_remote_code=False)
        monkeypatch.setattr(AutoModelForCausalLM._model_mapping, "_extra_content", {})
        config = type(load(spec, trust_remote_code=True).config)

        class Port(type(llama)):
            config_class = config

        AutoModelForCausalLM.register(config, Port, exist_ok=True)
        with pytest.raises(UsageError, match=r"built .*Port, .* not the checkpoint's own own\.Own"):
            load(spec, trust_remote_code=True)

    def test_an_option_that_its_own_class_would_ignore(self, llama, tmp_path):
        spec = ship(tmp_path, "Own")
        with pytest.raises(UsageError, match="did you mean 'attn_implementation'"):
            load(spec, trust_remote_code=True, atn_implementation="sdpa")
        with pytest.warns(UserWarning, match="the attention 'eager' in place of 'sdpa'"):
            load(spec, trust_remote_code=True, attn_implementation="sdpa")

    @pytest.mark.parametrize(
        "name", ["LLaMAForCausalLM", "LlamaLMHeadModel", "TFLlamaForCausalLM", "MistralForCausalLM"]
    )
    def test_an_old_or_foreign_name_loads_as_with_the_auto_classes(self, llama, tmp_path, name):
        model = load(amend(tmp_path, architectures=[name]))
        assert type(model) is type(llama) and torch.equal(logits(model), logits(llama))

    def test_an_old_name_of_an_encoder_decoder(self, tmp_path):
        from transformers import T5Config, T5ForConditionalGeneration

        config = T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
        T5ForConditionalGeneration(config).save_pretrained(tmp_path)
        model = load(amend(tmp_path, architectures=["T5WithLMHeadModel"]))
        assert type(model) is T5ForConditionalGeneration

    def test_a_name_that_loses_weights_warns_and_one_with_no_task_fails(self, llama, tmp_path):
        with pytest.warns(UserWarning, match="LlamaModel does not use lm_head.weight"):
            load(amend(tmp_path, architectures=["LlamaRewardModel"]))
        with pytest.raises(UsageError, match="has no class LlamaForJuggling"):
            load(amend(tmp_path, architectures=["LlamaForJuggling"]))

    def test_the_options_may_name_another(self, llama, tmp_path):
        config = type(llama.config)(**SIZES, architectures=["LlamaModel"])
        for options in {"architectures": ["LlamaModel"]}, {"config": config}:
            assert type(load(f"hf:{tmp_path}", **options)) is type(llama.model)

    def test_an_adapter_that_is_left_out_is_named(self, llama, tmp_path, monkeypatch):
        monkeypatch.setitem(sys.modules, "peft", None)
        # transformers has looked for it already.
        monkeypatch.setattr("transformers.integrations.peft.is_peft_available", lambda: False)
        (tmp_path / "adapter_config.json").write_text("{}")
        with pytest.warns(UserWarning, match="without its adapter; install peft"):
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
        with pytest.warns(UserWarning, match="has no setting final_dropot, so"):
            model = load(
                f"fairseq:{wav2vec2.build() / 'finetuned.pt'}",
                python=program("fairseq"),
                arg_overrides={"final_dropout": 0.25, "final_dropot": 0.5},
            )
        assert model.w2v_encoder.final_dropout.p == 0.25
        assert model.training is False

    def test_a_bare_state_dict_is_refused(self, program, tmp_path):
        torch.save({"weight": torch.ones(2)}, tmp_path / "model.pt")
        with pytest.raises(UsageError, match="name a whole checkpoint"):
            load(f"fairseq:{tmp_path}/model.pt", python=program("fairseq"))
