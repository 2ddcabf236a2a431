"""An accelerator's faster arithmetic is noise, and hides no fault. The reference is on the CPU."""

import contextlib
import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_parity import Parity
from pytest_parity.backends.torch import state
from pytest_parity.backends.torch.tensors import holds_float64
from tests.devices.accelerators import DEVICE
from tests.localize import ports
from tests.localize.ports import X, bisect, noise, places, scaled

HALVES = [torch.float16, torch.bfloat16]
HAS_TF32 = DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
NORM = "tower.0.pre_feed"


def stage(reference, candidate, inputs=X, cand_call=lambda model, x: model(x)):
    return Parity().stage("s", reference, lambda x: cand_call(candidate, x), inputs=inputs)


def assert_only_a_faint_fault_fails(check, dtype=torch.float32, **how):
    reference, candidate = ports.encoders(1)
    candidate.to(DEVICE, dtype)
    assert (result := check(reference, candidate, **how)), str(result)
    candidate.get_submodule(NORM).eps = 1e-3  # far under the noise of 16 bits
    assert not (result := check(reference, candidate, **how)), str(result)
    assert check is stage or places(result) == [NORM], str(result)


@pytest.mark.parametrize("check", [stage, bisect])
class TestInBothChecks:
    @pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
    def test_each_dtype(self, check, dtype):
        assert_only_a_faint_fault_fails(check, dtype)

    def test_tf32_in_products(self, check):
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            assert state.uses_tf32(nn.Linear(1, 1, device=DEVICE)) == HAS_TF32
            assert_only_a_faint_fault_fails(check)
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False

    def test_tf32_in_convolutions_as_it_is_by_default(self, check):
        def build():
            return nn.Sequential(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3))

        reference, candidate = ports.seeded(build), ports.seeded(build).to(DEVICE)
        images = noise(2, 32, 12, 12)
        assert state.uses_tf32(candidate) == HAS_TF32
        assert (result := check(reference, candidate, images)), str(result)
        assert places(check(reference, scaled(candidate, "2", 1.0002), images)) == ["2"]

    @pytest.mark.parametrize("dtype", HALVES)
    def test_autocast(self, check, dtype):
        def autocast(model, x):
            with torch.autocast(DEVICE, dtype):
                return model(x).float()

        assert_only_a_faint_fault_fails(check, cand_call=autocast)

    def test_autocast_around_the_check(self, check):
        with torch.autocast(DEVICE, torch.float16):
            assert_only_a_faint_fault_fails(check)

    def test_flash_attention_alone(self, check):
        def flash(model, x):
            # CUDA has that kernel from Ampere on, and MPS has no choice of kernels.
            has_flash = DEVICE == "cpu" or HAS_TF32
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if has_flash else contextlib.nullcontext():
                return model(x)

        assert_only_a_faint_fault_fails(check, torch.float16, cand_call=flash)


def test_only_float64_passes_for_a_rerun_in_float64():
    reference, candidate = (model.to(DEVICE) for model in ports.encoders(1))
    sides = (lambda x: reference(x).cpu().float()), (lambda x: candidate(x).cpu().float())
    check = Parity().stage("s", *sides, inputs=X)
    assert check and ("float64" in check.rows[0].allowed.basis) == holds_float64(DEVICE), str(check)


def test_weights_that_an_autocast_block_has_cast_are_cast_anew_for_each_run():
    def loss(model, x):
        return model(x).float().square().mean()

    reference, candidate = (model.to(DEVICE) for model in ports.encoders(1))
    with torch.autocast(DEVICE, torch.bfloat16):
        with torch.no_grad():
            candidate(X.to(DEVICE))
        check = Parity().gradients(reference, candidate, inputs=X, ref_loss=loss, cand_loss=loss)
        assert check, str(check)
        assert not stage(reference, scaled(candidate, "out", 1.5))


@pytest.mark.parametrize("dtype", HALVES)
def test_gradients_under_autocast_against_the_cpu(dtype):
    def loss(model, x):
        return model(x).float().square().mean()

    (reference, candidate), losses = ports.encoders(1), {"ref_loss": loss, "cand_loss": loss}
    with torch.autocast(DEVICE, dtype):
        check = Parity().gradients(reference, candidate.to(DEVICE), inputs=X, **losses)
        assert check, str(check)
        assert not Parity().gradients(reference, scaled(candidate, "out", 1.05), inputs=X, **losses)


def test_autocast_for_another_device_does_not_widen_a_limit():
    def limit():
        return stage(*ports.encoders(1)).rows[0].allowed

    expected = limit()
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would not, with no GPU
    try:
        assert limit() == expected
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_a_kernel_that_falls_back_to_float32_is_not_autocast_further():
    class NoDouble(nn.Linear):
        def forward(self, x):
            return single(x, self.weight, self.bias)

    @torch.overrides.wrap_torch_function(lambda *tensors: tensors)
    def single(x, weight, bias):
        assert x.dtype != torch.float64
        return nn.functional.linear(x, weight, bias)

    reference = ports.seeded(nn.Sequential, nn.Linear(ports.WIDTH, ports.WIDTH))
    candidate = ports.fill(nn.Sequential(NoDouble(ports.WIDTH, ports.WIDTH)), reference).to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert (check := stage(reference, candidate)), str(check)
        assert not stage(reference, scaled(candidate, "0", 1.001))


def test_attention_in_float64_may_take_the_plain_kernel_whichever_was_chosen():
    """On CUDA it is the only one with float64."""
    x = X[None].to(DEVICE)
    with sdpa_kernel([]), state.running("float32"):
        assert nn.functional.scaled_dot_product_attention(x, x, x).shape == x.shape
        assert not torch.backends.cuda.math_sdp_enabled()


@pytest.mark.slow
def test_experts_in_a_grouped_product():
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2, num_local_experts=4, initializer_range=0.1,
    )  # fmt: skip
    reference, ids = transformers.MixtralForCausalLM(config).eval(), torch.arange(48).reshape(2, 24)
    candidate = copy.deepcopy(reference).to(DEVICE, torch.bfloat16)
    reference.set_experts_implementation("eager")
    candidate.set_experts_implementation("grouped_mm")
    assert (check := bisect(reference, candidate, ids)), str(check)
    candidate.model.layers[0].mlp.experts.down_proj.data[1] *= 1.05
    assert places(check := bisect(reference, candidate, ids)) == ["model.layers.0.mlp.experts"]
