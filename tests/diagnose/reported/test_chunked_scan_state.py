"""A chunked state-space scan sums over the wrong axis when it carries states between chunks.

The first chunk is right and every later one is wrong. The report must point at the mixer, and say
that the error starts where the first chunk ends.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_parity import Parity

WIDTH, STATE, CHUNK = 12, 5, 8


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.a_log = nn.Parameter(torch.tensor([-1.5]))
        self.in_proj = nn.Linear(WIDTH, WIDTH + 2 * STATE + 1)
        self.out_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, u):
        x, b, c, step = self.in_proj(u).split([WIDTH, STATE, STATE, 1], -1)
        step, state, outputs = F.softplus(step), 0, []
        for t in range(u.shape[1]):
            decay = torch.exp(-self.a_log.exp() * step[:, t])[..., None]
            state = decay * state + (step[:, t] * x[:, t])[..., None] * b[:, t, None]
            outputs.append((state * c[:, t, None]).sum(-1))
        return self.out_proj(torch.stack(outputs, 1))


def decays(totals):
    """exp(totals[i] - totals[j]) where j <= i, and 0 elsewhere."""
    later = torch.ones(totals.shape[-1], totals.shape[-1], dtype=torch.bool).triu(1)
    return (totals[..., :, None] - totals[..., None, :]).masked_fill(later, -torch.inf).exp()


class Chunked(nn.Module):
    def __init__(self, carry):
        super().__init__()
        self.carry = carry
        self.log_rate = nn.Parameter(torch.zeros(1))
        self.inward = nn.Linear(WIDTH, WIDTH + 2 * STATE + 1)
        self.outward = nn.Linear(WIDTH, WIDTH)

    def forward(self, u):
        x, b, c, step = self.inward(u).unflatten(1, (-1, CHUNK)).split([WIDTH, STATE, STATE, 1], -1)
        step = F.softplus(step)
        x, totals = x * step, (-self.log_rate.exp() * step[..., 0]).cumsum(-1)
        within = (c @ b.mT * decays(totals)) @ x
        ends = torch.einsum("bnt,bntd,bnts->bnds", (totals[..., -1:] - totals).exp(), x, b)
        ends = F.pad(ends, (0, 0, 0, 0, 1, 0))
        across = decays(F.pad(totals[..., -1], (1, 0)).cumsum(-1))
        starts = torch.einsum("bij,bjds->bids" if self.carry else "bij,bjds->bjds", across, ends)
        carried = torch.einsum("bnt,bnts,bnds->bntd", totals.exp(), c, starts[:, :-1])
        return self.outward((within + carried).flatten(1, 2))


class Model(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.embed, self.mixer = nn.Embedding(50, WIDTH), mixer

    def forward(self, ids):
        x = self.embed(ids)
        return x + self.mixer(x)


def bisect(carry, length=24):
    torch.manual_seed(0)
    reference, port = Model(Recurrent()).eval(), Model(Chunked(carry)).eval()
    port.load_state_dict(dict(zip(port.state_dict(), reference.state_dict().values(), strict=True)))
    return Parity().bisect(reference, port, inputs=torch.randint(50, (2, length)))


@pytest.mark.parametrize("length", [24, 128])
def test_the_correct_port_passes(length):
    check = bisect(carry=True, length=length)
    assert check.ok, check


def test_the_fault_is_placed():
    check = bisect(carry=False)
    assert not check.ok
    assert [f.candidate for f in check.findings] == ["mixer"], check


def test_it_gives_both_sides_lines_and_where_the_error_starts():
    found = bisect(carry=False).findings[0]
    details = " ".join(found.details)
    assert found.cause == "unknown", found
    assert f"only {CHUNK} to 23 of 24 differ" in details, found
    assert {line.side for line in found.lines} == {"reference", "candidate"}
