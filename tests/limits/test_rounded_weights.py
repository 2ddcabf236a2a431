"""A 16-bit port whose output moves far for the rounding of its weights alone."""

import copy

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


def compared(reference, port):
    x = torch.rand(2048, 2, generator=torch.Generator().manual_seed(1)).half().float() + 1
    x[0] = torch.tensor([1, -1 + 2**-9])
    return Parity().stage("sensitive", reference, port, inputs=x.half().float().numpy())


def test_one_sensitive_row_is_allowed_for():
    check = compared(*sides())
    assert check and "what rounding the weights does" in check.rows[0].allowed.basis


def test_a_faint_fault_beside_it_still_fails():
    reference, port = sides()
    port[1].eps = 1e-7
    assert not compared(reference, port)
