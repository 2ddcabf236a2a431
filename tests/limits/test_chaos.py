"""Two 16-bit sides whose outputs one rounding changes grossly are judged by their logic."""

import pytest
import torch
from torch import nn

from pytest_parity import Parity


class Tipping(nn.Module):
    """With a large gain, the sine's argument has no digit left in 16 bits."""

    def __init__(self, gain, gain_first=False, offset=0):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(16, 16, bias=False)
        self.gain, self.gain_first, self.offset = gain, gain_first, offset

    def forward(self, x):
        x = x + self.offset - self.offset
        angle = self.linear(x * self.gain) if self.gain_first else self.linear(x) * self.gain
        return angle.sin()


def compared(reference, candidate, dtype=torch.bfloat16):
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(1)).bfloat16().float()
    sides = reference.bfloat16().to(dtype).eval(), candidate.bfloat16().eval()
    return Parity().stage("tipping", *sides, inputs=x.numpy())


def test_a_reference_in_float32_shows_how_sensitive_the_output_is():
    check = compared(Tipping(700), Tipping(700, gain_first=True), torch.float32)
    assert check and check.rows[0].max > 0.5
    assert not compared(Tipping(700), Tipping(700.1, gain_first=True), torch.float32)


def test_the_same_logic_passes_with_a_caveat():
    check = compared(Tipping(700), Tipping(700, gain_first=True))
    assert check.rows[0].max > 0.5
    assert check and "one rounding changes some outputs grossly" in check.caveats[0]


def test_other_logic_fails_however_faint():
    assert not compared(Tipping(700), Tipping(700.1, gain_first=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_candidate_gains_nothing_by_its_own_chaos(dtype):
    assert not compared(Tipping(1), Tipping(1, offset=1000), dtype)
