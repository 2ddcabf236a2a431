"""Folders that mlx-lm's own converter writes."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import transformers
from mlx_lm import convert, utils

from fixtures.folders import byte_tokenizer, decoder, edit, saved
from pytest_parity import backends, load
from pytest_parity.sides.paths import spec_for

SIZES = {"hidden_size": 64, "intermediate_size": 64, "eos_token_id": 2}
EPSILON = "--candidate-option=rms_norm_eps=1e-3"
SPELLING = """
from transformers import PreTrainedTokenizer

class Spelling(PreTrainedTokenizer):
    vocab_size = 128
    def get_vocab(self): return {chr(n): n for n in range(128)}
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return ord(token) % 128
    def _convert_id_to_token(self, index): return chr(index)
"""


def source(kind="llama", **settings):
    saved("a", decoder(kind, **SIZES, **settings), byte_tokenizer(eos_token="</s>"))


def converted(mode):
    source()
    convert("a", "b", quantize=True, q_mode=mode)


def experts_in_nvfp4():
    source("mixtral", num_local_experts=4, sliding_window=None)
    edit("a/config.json", rope_theta=1e6)
    model, tokenizer, config = utils.load("a", return_config=True)
    model, config = utils.quantize_model(model, config, 16, 4, "nvfp4", global_scale=True)
    utils.save("b", "a", model, tokenizer, config)


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "nvfp4", "mxfp8"])
def test_a_quantised_folder_is_judged_by_its_bare_name(check, mode):
    converted(mode)
    result = check("a", "b")
    assert result.code == 0 and "candidate mlx:b" in result.said, result.said
    result = check("a", "b", EPSILON)
    assert result.code == 1 and "set rms_norm_eps=1e-06" in result.said, result.said


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes"])
def test_the_folders_of_other_quantisers_stay_with_transformers(cli, method):
    transformers.LlamaConfig().save_pretrained("a")
    settings = {"bits": 4, "group_size": 128}
    edit("a/config.json", quantization_config=settings | {"quant_method": method})
    assert spec_for("a", None, {}).scheme == "hf"
    edit("a/config.json", quantization=settings)
    assert spec_for("a", None, {}).scheme == "hf"


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8", "global scale"])
def test_small_floats_are_written_back_as_they_were(cli, mode):
    experts_in_nvfp4() if mode == "global scale" else converted(mode)
    port = load("mlx:b")
    adapter = backends.of_model(port)
    for layer in adapter.layers(port):
        for weight in layer.weights:
            before = adapter.read(port, weight.name)
            adapter.write(port, weight.name, before)
            assert np.array_equal(adapter.read(port, weight.name).values(), before.values())


def test_experts_with_a_scale_of_their_own_are_judged(check):
    experts_in_nvfp4()
    assert (result := check("a", "b")).code == 0, result.said
    tensors = mx.load("b/model.safetensors")
    name = next(name for name in tensors if name.endswith("up_proj.global_scale"))
    tensors[name] = tensors[name] * mx.array([1, 1, 1.25, 1])
    mx.eval(tensors)
    mx.save_safetensors("b/model.safetensors", tensors, {"format": "mlx"})
    result = check("a", "b")
    assert result.code == 1 and "switch_mlp.up_proj" in result.said, result.said


def test_rounding_the_activations_is_a_cost_and_hides_no_fault(check):
    def cost(result):
        return float(result.said.partition("costs a relative error of ")[2].partition(",")[0])

    converted("mxfp8")
    of_weights = cost(check("a", "b"))
    edit("b/config.json", quantize_activations=True)
    result = check("a", "b")
    assert result.code == 0 and "with rounded inputs" in result.said, result.said
    assert cost(result) > of_weights
    result = check("a", "b", EPSILON)
    assert result.code == 1 and "set rms_norm_eps=1e-06" in result.said, result.said


def test_a_trusted_tokenizer_is_loaded_for_mlx_too(check):
    saved("a", decoder())
    Path("a/spelling.py").write_text(SPELLING)
    Path("a/tokenizer_config.json").write_text("{}")
    named = {"AutoTokenizer": ["spelling.Spelling", None]}
    edit("a/tokenizer_config.json", auto_map=named, tokenizer_class="Spelling")
    result = check("a", "mlx:a", "--trust-remote-code")
    assert result.code == 0 and "tokenizers" in result.out, result.said
