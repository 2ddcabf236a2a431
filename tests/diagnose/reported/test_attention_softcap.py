"""The reference bends its attention scores with `50 * tanh(s / 50)`; the port's kernel does not.

The report must point at the attention and tell of the cap, with its value.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_parity import Parity

WIDTH, HEADS, CAP = 32, 4, 50.0


def heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        scores = heads(self.q(x)) @ heads(self.k(x)).mT * 8**-0.5
        scores = torch.tanh(scores / CAP) * CAP + torch.full(scores.shape[-2:], -1e9).triu(1)
        return self.o((scores.softmax(-1) @ heads(self.v(x))).transpose(1, 2).flatten(2))


class Fused(nn.Module):
    def __init__(self, cap):
        super().__init__()
        self.cap = cap
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)

    def forward(self, x):
        q, k, v = map(heads, self.qkv(x).chunk(3, -1))
        if self.cap:
            scores = self.cap * (torch.einsum("bhqd,bhkd->bhqk", q, k) / (8**0.5 * self.cap)).tanh()
            future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
            y = scores.masked_fill(future, -torch.inf).softmax(-1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).reshape(x.shape))


class Model(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.norm, self.attention, self.head = nn.RMSNorm(WIDTH), attention, nn.Linear(WIDTH, 8)

    def forward(self, x):
        return self.head(x + self.attention(self.norm(x)))


def bisect(cap, sharpness=4.0):
    torch.manual_seed(0)
    reference, port = Model(Attention()).eval(), Model(Fused(cap)).eval()
    source = reference.attention
    source.q.weight.data *= sharpness
    source.k.weight.data *= sharpness
    port.attention.qkv.weight.data = torch.cat([source.q.weight, source.k.weight, source.v.weight])
    port.attention.out.load_state_dict(source.o.state_dict())
    port.head.load_state_dict(reference.head.state_dict())
    return Parity().bisect(reference, port, inputs=torch.randn(2, 12, WIDTH))


def test_the_correct_port_passes():
    check = bisect(CAP)
    assert check.ok, check


@pytest.mark.parametrize("sharpness", [1.0, 4.0], ids=["untrained", "trained"])
def test_the_fault_is_placed(sharpness):
    check = bisect(0.0, sharpness)
    assert not check.ok
    assert [f.candidate for f in check.findings] == ["attention"], check


def test_the_line_of_the_cap_comes_first():
    found = bisect(0.0).findings[0]
    assert "torch.tanh(scores / CAP)" in found.lines[0].text, found
    assert any("scaled_dot_product_attention" in line.text for line in found.lines), found
    assert "div by 50, tanh, mul by 50" in " ".join(found.details), found
    assert not found.confirmed
