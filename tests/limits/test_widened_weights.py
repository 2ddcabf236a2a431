"""A 16-bit port that keeps some weights in float32, as they were or rounded to 16 bits first."""

import copy

import pytest
import torch
from torch import nn

from pytest_parity import Parity

WIDTH = 32


class Classifier(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.positions = nn.Parameter(torch.randn(7, WIDTH))
        self.patches, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.eval()

    def forward(self, x):
        return self.head(self.norm((self.patches(x) + self.positions).to(x.dtype)))


def bisect(reference, candidate):
    return Parity().bisect(reference, candidate, inputs=torch.randn(2, 7, WIDTH))


def places(check):
    return [finding.candidate for finding in check.findings]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("rounded", [True, False])
class TestInTorch:
    @staticmethod
    def pair(seed, dtype, rounded):
        wide = Classifier(seed)
        half = copy.deepcopy(wide).to(dtype)
        half.positions.data = (half if rounded else wide).positions.data.float().clone()
        return wide, half

    def test_it_passes_with_no_caveat(self, dtype, order, rounded):
        for seed in range(3):
            check = bisect(*self.pair(seed, dtype, rounded)[::order])
            assert check and not check.caveats, check

    def test_a_faint_fault_is_placed(self, dtype, order, rounded):
        wide, half = self.pair(0, dtype, rounded)
        half.norm.eps = 1e-4
        check = bisect(*(wide, half)[::order])
        assert places(check) == ["norm"] and not check.rows[0].ok, check

    def test_so_is_one_in_such_a_weight(self, dtype, order, rounded):
        wide, half = self.pair(0, dtype, rounded)
        half.positions.data *= 1.0005
        assert not bisect(*(wide, half)[::order])


def test_in_a_float32_port_a_weight_that_went_through_16_bits_is_a_fault():
    reference, port = Classifier(0), Classifier(0)
    port.positions.data = port.positions.data.bfloat16().float()
    assert not bisect(reference, port)


def in_flax(reference, epsilon=1e-5):
    """Loaded by casting every weight to bfloat16, into variables that keep their own dtype."""
    from flax import nnx
    from jax import numpy as jnp

    class Port(nnx.Module):
        def __init__(self):
            how = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
            self.positions = nnx.Param(jnp.zeros((7, WIDTH)))
            self.patches = nnx.Linear(WIDTH, WIDTH, **how)
            self.norm = nnx.LayerNorm(WIDTH, epsilon=epsilon, **how)
            self.head = nnx.Linear(WIDTH, WIDTH, **how)

        def __call__(self, x):
            return self.head(self.norm(self.patches(x) + self.positions[...]))

    port = Port()
    for variable, weight in [
        (port.positions, reference.positions),
        (port.patches.kernel, reference.patches.weight.T),
        (port.patches.bias, reference.patches.bias),
        (port.head.kernel, reference.head.weight.T),
        (port.head.bias, reference.head.bias),
    ]:
        variable[...] = jnp.asarray(weight.detach().numpy(), jnp.bfloat16).astype(variable.dtype)
    return port


@pytest.mark.slow
def test_a_flax_port_whose_loader_rounded_a_float32_variable():
    for seed in range(2):
        reference = Classifier(seed)
        check = bisect(reference, in_flax(reference))
        assert check and not check.caveats, check
    assert places(bisect(reference, in_flax(reference, epsilon=1e-4))) == ["norm"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_check_takes_such_a_table_for_the_reference_s(dtype):
    torch.manual_seed(0)
    wide = nn.Sequential(nn.Embedding(500, 8), nn.Linear(8, 600)).eval()
    half = copy.deepcopy(wide).to(dtype)
    half[0].float().register_forward_hook(lambda module, args, rows: rows.to(dtype))
    assert all(Parity().check(wide, half, budget=0))
    half[0].weight.data[499, 0] += 0.25
    assert not all(Parity().check(wide, half, budget=0))
    # In a float32 port, a table that went through 16 bits is a fault.
    port = copy.deepcopy(wide)
    port[0].weight.data[499] = port[0].weight.data[499].to(dtype).float()
    assert not all(Parity().check(wide, port, budget=0))
