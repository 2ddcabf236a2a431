"""MLX modules and mlx-lm's models, against torch."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from mlx import nn as mn
from torch import nn

from pytest_parity import Parity, UsageError, backends, load, transfer
from pytest_parity.cli import main

IDS = np.array([[5, 9, 33, 41, 7, 12, 2, 60]])
X = np.random.default_rng(0).standard_normal((2, 6, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.1)
    model = transformers.LlamaForCausalLM(config)
    model.model.norm.weight.data += 0.1 * torch.randn(64)
    model.save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return path


def bisect(folder, port):
    return Parity().bisect(
        load(f"hf:{folder}"), port, inputs=IDS, ref_call=lambda m, x: m(x).logits
    )


def test_parity_check_passes_mlx_lm_and_decodes_with_its_cache(folder, capsys):
    assert main(["check", str(folder), f"mlx:{folder}", "--budget=10"]) == 0
    out = capsys.readouterr().out
    assert "judged 100%" in " ".join(out.split()) and "  decode " in out


@pytest.mark.parametrize(
    ("setting", "place"),
    [
        ({"rms_norm_eps": 1e-5}, "input_layernorm"),
        ({"rope_traditional": True}, "self_attn"),
        ({"rope_theta": 100.0}, "self_attn"),
    ],
)
def test_a_wrong_setting_is_placed_and_named(folder, setting, place):
    first = bisect(folder, load(f"mlx:{folder}", **setting)).findings[0]
    assert first.candidate.startswith(f"model.layers.0.{place}")
    assert first.setting[0] == next(iter(setting))


def test_bfloat16_passes_and_a_fault_under_its_noise_does_not(folder):
    port = load(f"mlx:{folder}", dtype="bfloat16")
    assert (check := bisect(folder, port)), str(check)
    port.model.layers[1].mlp.up_proj.weight *= 1.02
    assert bisect(folder, port).findings[0].candidate == "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_a_quantised_layer_reads_as_floats_and_is_left_as_it_was(folder, bits):
    port = load(f"mlx:{folder}")
    mn.quantize(port, 32, bits)
    adapter, name = backends.of_model(port), "lm_head.weight"
    packed, read = np.array(port.lm_head.weight), adapter.read(port, name)
    true = load(f"hf:{folder}").lm_head.weight.detach().numpy()
    assert np.abs(read.values() - true).max() < np.ptp(true) / 2**bits
    adapter.write(port, name, read)
    check = bisect(folder, port)
    assert check and check.rows[0].max < 1e-4, str(check)
    assert f"affine {bits}-bit" in check.quantisation[0] and "KL" in check.quantisation[1]
    assert np.array_equal(port.lm_head.weight, packed)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_quantising_hides_neither_a_setting_nor_a_weight(folder, dtype):
    def quantised(scale=1.0, **settings):
        port = load(f"mlx:{folder}", dtype=dtype, **settings)
        port.model.layers[1].mlp.up_proj.weight *= scale
        mn.quantize(port, 32, 4)
        reference = load(f"hf:{folder}")
        return Parity().bisect(reference, port, inputs=IDS, ref_call=lambda m, ids: m(ids).logits)

    assert quantised(), str(quantised())
    assert quantised(rms_norm_eps=1e-5).findings[0].setting == ("rms_norm_eps", 1e-6)
    assert quantised(1.05).findings[0].candidate == "model.layers.1.mlp.up_proj.weight"


class Residual(mn.Module):
    def __init__(self, width=8, eps=1e-5):
        super().__init__()
        self.layers = [mn.Linear(8, width), mn.LayerNorm(width, eps), mn.Linear(width, width)]
        self.eval()

    def __call__(self, x):
        x = self.layers[1](self.layers[0](x))
        x += self.layers[2](x)
        return x


class InTorch(nn.Sequential):
    def __init__(self, width=8):
        super().__init__(nn.Linear(8, width), nn.LayerNorm(width), nn.Linear(width, width))
        self.eval()

    def forward(self, x):
        x = self[1](self[0](x))
        return x + self[2](x)


@pytest.mark.parametrize("width", [8, 2048])
def test_a_sum_in_place_and_a_wide_norm_are_no_faults(width):
    source, right, wrong = InTorch(width), Residual(width), Residual(width, eps=1e-3)
    for port in (right, wrong):
        transfer(source, port)
    assert (check := Parity().bisect(source, right, inputs=X)), str(check)
    assert (check := Parity().bisect(right, source, inputs=X)), str(check)
    findings = Parity().bisect(source, wrong, inputs=X).findings
    assert [(each.candidate, each.cause) for each in findings] == [("layers.1", "norm-epsilon")]


def test_a_check_leaves_mlx_as_it_found_it():
    model, call = Residual(), mn.Linear.__call__
    mx.random.seed(1)
    expected = mx.random.normal((2,))
    mx.random.seed(1)
    Parity().bisect(InTorch(), model, inputs=X)
    assert mx.array_equal(mx.random.normal((2,)), expected)
    assert mn.Linear.__call__ is call and model(mx.array(X)).dtype == mx.float32 != mx.float64


def test_a_run_in_float64_may_lie_within_another():
    model = Residual()
    with backends.running("float32"):
        with backends.running("float32"):
            assert model(mx.array(X)).dtype == mx.float64
        assert model(mx.array(X)).dtype == mx.float64
    assert model(mx.array(X)).dtype != mx.float64


def first(model, x):
    return model(x)[0]


def channels_first(model, x):
    return model(x.transpose(1, 2)).transpose(1, 2)


LAYERS = {
    "conv": (lambda: nn.Conv1d(8, 8, 3), lambda: mn.Conv1d(8, 8, 3), channels_first, None),
    "transposed": (
        lambda: nn.ConvTranspose1d(8, 4, 3, 2),
        lambda: mn.ConvTranspose1d(8, 4, 3, 2),
        channels_first,
        None,
    ),
    "lstm": (lambda: nn.LSTM(8, 5, batch_first=True), lambda: mn.LSTM(8, 5), first, first),
    "rnn": (lambda: nn.RNN(8, 5, batch_first=True), lambda: mn.RNN(8, 5), first, None),
    "gru": (lambda: nn.GRU(8, 5, batch_first=True), lambda: mn.GRU(8, 5), first, None),
}


@pytest.mark.parametrize("name", LAYERS)
def test_transfer_knows_the_layout_of(name):
    build, build_port, call, port_call = LAYERS[name]
    source, port = build(), build_port()
    transfer(source, port)
    start = {"hidden": mx.zeros((2, 5))} if name == "gru" else {}  # or MLX leaves out a bias
    got = (port_call or (lambda model, x: model(x, **start)))(port, mx.array(X))
    np.testing.assert_allclose(got, call(source, torch.tensor(X)).detach(), atol=1e-5)


def test_transfer_by_running_fills_a_model_of_mlx_lm(folder):
    port = load(f"mlx:{folder}", rope_traditional=True)
    result = transfer(load(f"hf:{folder}"), port, inputs=IDS, ref_call=lambda m, x: m(x).logits)
    assert "RoPE" in str(result) and bisect(folder, port).rows[0].max < 1e-4


@pytest.mark.parametrize(
    ("change", "options", "said"),
    [
        ({"model_type": "nonesuch"}, {}, "nonesuch not supported"),
        ({"model_file": "own.py"}, {}, "custom module"),
        ({}, {"rms_norm_epsilon": 1}, "unknown option 'rms_norm_epsilon'"),
        ({}, {"dtype": "int8"}, "give one of float32"),
    ],
)
def test_a_folder_that_cannot_be_loaded(folder, tmp_path, change, options, said):
    config = json.loads(Path(folder, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    with pytest.raises(UsageError, match=said):
        load(f"mlx:{tmp_path}", **options)
