"""`parity convert` and its script write the model that was checked, as its library saves it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from fixtures.folders import (
    autoencoder,
    bart,
    bert,
    byte_tokenizer,
    config_alone,
    decoder,
    edit,
    pooling_stage,
    rewrite,
    saved,
)

OF_DIFFUSERS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def convert(cli):
    def run(target, *flags, code=0):
        result = cli("convert", "a", target, "--out=out", "--script=convert.py", *flags)
        assert result.code == code, result.said
        assert Path("out").exists() == Path("convert.py").exists() == (code == 0)
        return result

    return run


def script(*args):
    subprocess.run([sys.executable, "-I", "convert.py", *args], check=True)


def assert_equal(first, second):
    torch.testing.assert_close(load_file(first), load_file(second), atol=0, rtol=0)


def test_a_source_of_which_nothing_loads_is_refused(cli, convert):
    rewrite(saved("a", decoder()), lambda old: {f"_orig_mod.{k}": v for k, v in old.items()})
    assert convert(config_alone("a"), code=2).accepts == ["unloaded"]


def test_a_head_that_the_target_would_lose_or_leave_at_random(cli, convert):
    saved("a", bart())
    convert(config_alone("a", architectures=["BartForQuestionAnswering"]), code=2)


def test_a_setting_that_the_input_does_not_show(cli, convert):
    saved("a", decoder("mistral", sliding_window=40))
    assert "differs from 41" in convert(config_alone("a", sliding_window=None), code=2).said


def test_labels_that_the_target_lacks(cli, convert):
    saved("a", bert("BertForSequenceClassification", id2label={0: "bad", 1: "LABEL_1"}))
    edit(target := config_alone("a"), drop=["id2label", "label2id"])
    assert convert(target, code=2).accepts == ["setting:id2label.0"]
    convert(target, "--accept=setting:id2label.0")


@pytest.mark.parametrize(
    "settings",
    [{"kind": "mixtral", "num_local_experts": 3, "num_hidden_layers": 2}, {"kind": "gpt_neox"}],
    ids=str,
)
def test_tensors_have_the_names_that_save_pretrained_gives(cli, convert, settings):
    convert(config_alone(saved("a", decoder(**settings))))
    script("a", "again")
    assert_equal("out/model.safetensors", "a/model.safetensors")
    assert_equal("again/model.safetensors", "a/model.safetensors")
    assert "np.stack" not in Path("convert.py").read_text().partition("def rules")[0]


@pytest.mark.parametrize("variant", [None, "ema"])
def test_the_script_reads_the_file_that_was_checked(cli, convert, variant):
    right = load_file(saved("a", decoder()) / "model.safetensors")
    for factor, other in enumerate(("ema", "fp16", "non_ema", "a", "z"), 2):
        scaled = {name: tensor / factor for name, tensor in right.items()}
        save_file(scaled, f"a/model.{other}.safetensors", {"format": "pt"})
    convert(config_alone("a"), *([f"--source-option=variant={variant}"] if variant else []))
    script("a", "again")
    checked = f"a/model.{variant}.safetensors" if variant else "a/model.safetensors"
    assert_equal("again/model.safetensors", checked)


@pytest.mark.slow
def test_a_model_of_diffusers(cli, convert):
    import diffusers

    saved("a", autoencoder())
    diffusers.AutoencoderKL.from_config(autoencoder().config).save_pretrained("a", variant="fp16")
    convert(config_alone("a"), "--target-option=scaling_factor=0.5")
    script("a", "target")
    assert diffusers.AutoencoderKL.from_pretrained("out").config.scaling_factor == 0.5
    for folder in ("out", "target"):
        assert_equal(f"{folder}/{OF_DIFFUSERS}", f"a/{OF_DIFFUSERS}")


def test_the_folder_generates_and_tokenises_as_the_source_does(cli, convert, check):
    model = decoder()
    model.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=[2, 7])
    convert(config_alone(saved("a", model, byte_tokenizer())))
    assert tf.AutoModelForCausalLM.from_pretrained("out").generation_config.temperature == 0.6
    assert (result := check("a", "out")).code == 0 and "tokenizers" in result.out, result.said


def test_the_target_adds_no_end_token_that_the_source_lacks(cli, convert, check):
    source = saved("a", decoder(bos_token_id=None, eos_token_id=None))
    convert(config_alone(source, eos_token_id=2))
    assert check("a", "out").code == 0


def test_settings_for_generation_in_the_targets_config_are_kept(cli, convert):
    wanted = {"num_beams": 4, "forced_bos_token_id": 7, "no_repeat_ngram_size": 3}
    convert(config_alone(saved("a", bart()), **wanted))
    found = tf.BartForConditionalGeneration.from_pretrained("out").generation_config
    assert {name: getattr(found, name) for name in wanted} == wanted


def test_subfolders_come_too_and_secrets_do_not(cli, convert):
    target = config_alone(saved("a", bert()))
    pooling_stage("target", "cls_token")
    for name in (".env", "credentials.json", "id_rsa", "1_Pooling/.env", "notes.txt"):
        Path("target", name).write_text("hush")
    saved("target/older", bert())
    convert(target)
    written = {str(file.relative_to("out")) for file in Path("out").rglob("*") if file.is_file()}
    assert written == {"config.json", "model.safetensors", "modules.json", "1_Pooling/config.json"}


def test_a_folder_of_floats_does_not_say_that_it_is_quantised(cli, convert):
    how = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    convert(config_alone(saved("a", decoder()), quantization_config=how))
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())


@pytest.mark.slow
def test_a_target_of_mlx_lm_is_loaded(cli):
    saved("a", decoder())
    assert (result := cli("convert", "a", "mlx:a", "--script=convert.py")).code == 0, result.said
