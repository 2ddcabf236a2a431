"""Sinusoids of angles near 1000, which both sides take in float32, in a pair with a 16-bit side."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from pytest_parity import Parity

HALF_WIDTH = 32
STEPS = torch.tensor([999, 981])


def frequencies(base=1e4):
    return torch.exp(-math.log(base) * torch.arange(HALF_WIDTH, dtype=torch.float32) / HALF_WIDTH)


def sinusoids(steps, frequencies):
    angles = steps[:, None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1)


class Computed(nn.Module):
    base = 1e4

    def forward(self, steps):
        return sinusoids(steps, frequencies(self.base))


class KeptFrequencies(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = frequencies()  # no buffer, so that a cast of the model leaves it

    def forward(self, steps):
        return sinusoids(steps, self.frequencies)


class KeptTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = sinusoids(torch.arange(1000), frequencies())

    def forward(self, steps):
        return self.table[steps]


class Denoiser(nn.Module):
    def __init__(self, time, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.time = nn.Linear(32, 32), time
        self.mlp = nn.Sequential(nn.Linear(2 * HALF_WIDTH, 32), nn.SiLU(), nn.Linear(32, 32))

    def forward(self, x, steps):
        return self.first(x) + self.mlp(self.time(steps).to(x.dtype))


def pair(times, half, seed=0):
    models = [Denoiser(time(), seed).eval() for time in times]
    models[half].bfloat16()
    return models


def bisect(models, steps=STEPS):
    return Parity().bisect(*models, inputs=(torch.randn(2, 32), steps))


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kept", [KeptFrequencies, KeptTable])
class TestOneSideKeepsWhatTheOtherComputes:
    def test_the_port_passes_with_no_caveat(self, kept, order, half):
        for seed in range(3):
            check = bisect(pair((kept, Computed)[::order], half, seed), STEPS - 7 * seed)
            assert check and not check.caveats, check

    def test_a_base_that_is_off_by_a_ten_thousandth_is_placed(self, kept, order, half):
        models = pair((kept, Computed)[::order], half)
        models[::order][1].time.base = 10_001
        check = bisect(models)
        assert [finding.candidate for finding in check.findings] == ["time"], check
        assert not check.rows[0].ok


@pytest.mark.parametrize("half", [0, 1])
class TestATimestepThatIsAFloat:
    """The 16-bit side is given its inputs in 16 bits, where 999 is 1000."""

    def test_the_port_passes_and_says_what_that_hides(self, half):
        for seed in range(3):
            check = bisect(pair((Computed, Computed), half, seed), STEPS - 8.5 * seed)
            assert check and "noise is unseen in the inputs" in check.caveats[0], check

    def test_a_faint_fault_is_placed(self, half):
        models = pair((Computed, Computed), half)
        models[1].time.base = 10_001
        check = bisect(models, STEPS.float())
        assert [finding.candidate for finding in check.findings] == ["time"], check

    def test_frequencies_that_the_cast_rounded_still_fail(self, half):
        class Buffered(KeptFrequencies):
            def __init__(self):
                nn.Module.__init__(self)
                self.register_buffer("frequencies", frequencies())

        assert not bisect(pair((Buffered, Buffered), half), STEPS.float())


@pytest.mark.slow
@pytest.mark.parametrize(("base", "agrees"), [(10_000, True), (10_001, False)])
def test_a_flax_port_that_computes_what_the_reference_keeps(base, agrees):
    from flax import nnx
    from jax import numpy as jnp

    class Port(nnx.Module):
        def __init__(self, linear):
            self.out = nnx.Linear(2 * HALF_WIDTH, 32, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
            self.out.kernel[...] = jnp.asarray(linear.weight.detach().numpy().T, jnp.bfloat16)
            self.out.bias[...] = jnp.asarray(linear.bias.detach().numpy(), jnp.bfloat16)

        def __call__(self, steps):
            angles = steps[:, None] * jnp.exp(-math.log(base) * jnp.arange(HALF_WIDTH) / HALF_WIDTH)
            waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)
            return self.out(waves.astype(jnp.bfloat16))

    torch.manual_seed(0)
    reference = nn.Sequential(KeptTable(), nn.Linear(2 * HALF_WIDTH, 32)).eval()
    check = Parity().bisect(reference, Port(reference[1]), inputs=np.array([999, 981]))
    assert check.ok == agrees, check
