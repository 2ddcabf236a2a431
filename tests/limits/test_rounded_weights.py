"""A 16-bit port whose output moves far for the rounding of its weights alone."""

import copy

import pytest
import torch
from torch import nn

from pytest_parity import Parity


def sides():
    """The first row is the difference of two weights that are equal in 16 bits."""
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(2, 32, bias=False), nn.LayerNorm(32, eps=1e-12)).eval()
    weight = reference[0].weight.data
    weight[:, 0] = weight[:, 0].half().float()
    weight[:, 1] = weight[:, 0] * (1 + 1e-4 * torch.randn(32))
    return reference, copy.deepcopy(reference).half()


def compared(reference, port, rows=2048, sensitive_rows=1):
    x = torch.rand(rows, 2, generator=torch.Generator().manual_seed(1)).half().float() + 1
    x[:sensitive_rows] = torch.tensor([1, -1 + 2**-9])
    return Parity().stage("sensitive", reference, port, inputs=x.half().float().numpy())


@pytest.mark.parametrize("rows", [24, 2048])
def test_one_sensitive_row_is_allowed_for(rows):
    check = compared(*sides(), rows)
    assert check and "what rounding the weights does" in check.rows[0].allowed.basis


def test_a_faint_fault_beside_it_still_fails():
    reference, port = sides()
    port[1].eps = 1e-7
    assert not compared(reference, port)


def test_weights_whose_rounding_moves_many_rows_are_named_as_the_cause():
    check = compared(*sides(), rows=64, sensitive_rows=32)
    assert check.differs and check.rows[0].cause == "precision"
    assert "when its weights and buffers are rounded to float16" in check.rows[0].detail


class Cancelling(nn.Module):
    """The terms of the first output cancel, until the weights are rounded."""

    def __init__(self, x, offset=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(64, 64)
        self.linear.bias.data[0] -= self.linear(x)[0, 0].item() - 1e-6
        self.offset = offset

    def forward(self, x):
        return self.linear(x) + self.offset * (torch.arange(64) == 0).to(x.dtype)


@pytest.mark.parametrize(("offset", "passes"), [(2e-8, True), (2e-7, True), (1e-5, False)])
def test_an_element_near_zero_may_differ_by_a_float32_rounding_of_the_rest(offset, passes):
    x = torch.randn(1, 64, generator=torch.Generator().manual_seed(1)).bfloat16().float()
    reference, port = Cancelling(x).eval(), Cancelling(x, offset).bfloat16().eval()
    assert Parity().stage("near zero", reference, port, inputs=x.numpy()).ok == passes
