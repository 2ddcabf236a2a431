"""Outputs of two elements, which may be small by chance, as their terms cancel."""

import copy

import pytest
import torch
from torch import nn

from pytest_parity import Parity

BF16 = torch.bfloat16
DTYPES = [(torch.float32, BF16), (BF16, torch.float32), (BF16, BF16)]


def scorer(seed, dtypes, left=None):
    """A reference with weight norm, its folded port, and two rows to score.

    With `left`, a bias cancels all but that share of the scores.
    """
    torch.manual_seed(seed)
    reference = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1)).eval()
    x = torch.randn(2, 32)
    port = copy.deepcopy(reference)
    with torch.no_grad():
        for index in (0, 2):
            layer = nn.utils.parametrizations.weight_norm(reference[index])
            gain = layer.parametrizations.weight.original0
            gain *= 1 + torch.rand_like(gain)
            port[index].weight.copy_(layer.weight)
        if left:
            x = x[:1] + left * x
            reference[2].bias -= reference(x).mean() * (1 - left)
            port[2].bias.copy_(reference[2].bias)
    return reference.to(dtypes[0]), port.to(dtypes[1]), x


def stage(reference, port, x):
    return Parity().stage("s", reference, port, inputs=x)


@pytest.mark.parametrize("dtypes", DTYPES)
@pytest.mark.parametrize("left", [None, 0.01])
def test_a_port_with_its_weight_norm_folded_passes_on_every_seed(dtypes, left):
    for seed in range(40):
        assert (check := stage(*scorer(seed, dtypes, left))), f"seed {seed}: {check}"


@pytest.mark.parametrize("dtypes", DTYPES)
def test_a_bias_that_is_off_by_a_few_roundings_of_the_terms_fails(dtypes):
    for seed in range(10):
        reference, port, x = scorer(seed, dtypes, left=0.01)
        port[2].bias.data += 0.06
        assert not stage(reference, port, x), f"seed {seed}"


def test_so_it_is_for_a_port_that_cannot_be_upcast():
    def compiled(port):
        def run(x):
            with torch._C.DisableTorchFunction():
                return port(x.half()).numpy(force=True)

        return run

    for seed in range(20):
        reference, port, x = scorer(seed, (torch.float32, torch.float16), left=0.01)
        check = stage(reference, compiled(port), x)
        assert check and "below float16 noise is unseen" in check.caveats[0], f"seed {seed}"
        port[2].bias.data += 0.01
        assert not stage(reference, compiled(port), x), f"seed {seed}"


def test_with_the_same_weights_a_faint_fault_fails_however_far_the_terms_cancel():
    for seed in range(10):
        _, reference, x = scorer(seed, (torch.float32, torch.float32), left=0.01)
        port = copy.deepcopy(reference).to(BF16)
        assert (check := stage(reference, port, x)), f"seed {seed}: {check}"
        port[1] = nn.LeakyReLU(1e-3)
        assert not stage(reference, port, x), f"seed {seed}"


class Offset(nn.Module):
    """Loses all its digits in 16 bits, though nothing cancels in the function that it computes."""

    def forward(self, x):
        return (x + 1000) - 1000


def test_careless_16_bit_code_is_not_taken_for_cancelling_terms():
    _, reference, x = scorer(0, (torch.float32, torch.float32))
    port = copy.deepcopy(reference).insert(2, Offset()).to(BF16)
    assert not stage(reference, port, x)
