"""Experts in one tensor against the same experts apart."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import MixtralConfig, MixtralForCausalLM

from pytest_parity.checks.weights import weights
from pytest_parity.cli import main
from tests.localize.experts import ByToken, Model, Stacked


@pytest.fixture(params=["models", "state dicts", "files"])
def check(request, tmp_path):
    def given(model, name):
        if request.param == "files":
            save_file(model.state_dict(), tmp_path / name)
            return tmp_path / name
        return model if request.param == "models" else model.state_dict()

    return lambda ref, cand, **how: weights(
        given(ref, "a.safetensors"), given(cand, "b.safetensors"), **how
    )


def test_stacked_experts_equal_separate_ones(check):
    apart, stacked = Model(ByToken), Model(Stacked)
    for result in (check(apart, stacked), check(stacked, apart)):
        assert result.ok
        assert len(result.rows) == len(apart.state_dict())


def test_a_changed_expert_is_named_on_both_sides(check):
    stacked = Model(Stacked)
    stacked.mixture.experts.down.data[4, 3, 5] += 0.01
    (finding,) = check(Model(ByToken), stacked).findings
    assert finding.reference == "mixture.experts.4.down.weight"
    assert finding.candidate == "mixture.experts.down.4"
    assert check(Model(ByToken), stacked, ignore="*.experts.down").ok


@pytest.mark.parametrize("order", [[0, 2, 1, 3, 4, 5], [1, 2, 3, 4, 5, 0], [5, 4, 3, 2, 1, 0]])
def test_experts_in_another_order_fail(check, order):
    stacked = Model(Stacked)
    for weight in stacked.mixture.experts.parameters():
        weight.data = weight.data[order]
    assert not check(Model(ByToken), stacked).ok


def test_up_before_gate_fails(check):
    stacked = Model(Stacked)
    fused = stacked.mixture.experts.gate_up
    fused.data = torch.cat(fused.data.chunk(2, 1)[::-1], 1)
    assert not check(Model(ByToken), stacked).ok


def test_mixtral_equals_the_folder_that_it_saved(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_local_experts": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = MixtralForCausalLM(MixtralConfig(num_hidden_layers=4, **sizes, **heads))
    model.save_pretrained(tmp_path / "apart")
    save_file(model.state_dict(), tmp_path / "stacked.safetensors")
    result = weights(model, tmp_path / "apart")
    assert result.ok
    assert len(result.rows) > len(model.state_dict())
    assert main(["diff", str(tmp_path / "apart"), str(tmp_path / "stacked.safetensors")]) == 0
    fused = model.model.layers[1].mlp.experts.gate_up_proj.data
    fused[2] = torch.cat(fused[2].chunk(2)[::-1])  # only its siblings show that w1 is the gate
    places = {finding.candidate for finding in weights(model, tmp_path / "apart").findings}
    assert places == {f"model.layers.1.block_sparse_moe.experts.2.w{n}.weight" for n in (1, 3)}
