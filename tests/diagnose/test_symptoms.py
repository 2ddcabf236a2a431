"""A repair that only makes up for the mistake must not be given as its cause."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_parity import Parity

X = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))


def first_finding(reference, port, inputs=X):
    return Parity().bisect(reference.eval(), port.eval(), inputs=inputs).findings[0]


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function, self.last = nn.Linear(8, 16), function, nn.Linear(16, 4)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


@pytest.mark.parametrize(
    ("ref", "cand", "words"),
    [
        (nn.ReLU(), torch.abs, "computes ReLU, the candidate the absolute value"),
        (F.relu, lambda x: (x * x).sqrt(), "computes ReLU, the candidate the absolute value"),
        (F.relu, lambda x: F.threshold(x, -0.5, -0.5), "computes ReLU, the candidate another"),
        (torch.abs, F.relu, "computes the absolute value, the candidate ReLU"),
    ],
)
def test_a_function_that_the_right_one_would_leave_idle_is_no_missing_step(ref, cand, words):
    found = first_finding(Between(ref), Between(cand))
    assert (found.cause, found.confirmed) == ("activation", True), found
    assert words in found.message


def test_an_epsilon_outside_the_root_is_no_other_epsilon_though_all_rows_have_one_spread():
    def norm(root):
        def function(x):
            x = F.normalize(x, dim=-1)
            return x / root(x.square().mean(-1, keepdim=True))

        return function

    reference = Between(norm(lambda variance: (variance + 1e-3).sqrt()))
    port = Between(norm(lambda variance: variance.sqrt() + 1e-3))
    found = first_finding(reference, port)
    assert (found.cause, found.confirmed) == ("norm-epsilon", True), found
    assert "after the square root" in found.message


def test_a_factor_on_the_input_is_not_confirmed_where_a_folded_weight_may_hold_it():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Conv1d(6, 8, 3), nn.BatchNorm1d(8), nn.Tanh()).eval()
    reference[1].running_var.uniform_(0.5, 2)
    port = nn.Sequential(nn.utils.fuse_conv_bn_eval(*reference[:2]), nn.Tanh())
    port[0].weight.data *= 1.1
    found = first_finding(reference, port)
    assert not (found.cause == "scale" and found.confirmed), found
    assert "weight" in found.message


def rotated(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Rotary(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(8, 8)
        self.register_buffer("rates", 100 ** (-torch.arange(4) / 4))

    def angles(self):
        return torch.arange(6)[:, None] * self.rates

    def attend(self, x):
        angles = self.angles()
        q, k = (rotated(part, angles.cos(), angles.sin()) for part in (x, x.flip(-1)))
        return F.scaled_dot_product_attention(q, k, x, is_causal=True)

    def forward(self, x):
        return self.attend(super().forward(x)[:, None])


def test_rates_that_were_never_loaded_are_no_other_positions():
    port = Rotary()
    port.rates.zero_()
    found = first_finding(Rotary(), port)
    assert (found.cause, found.confirmed) == ("buffer-differs", True), found
    assert "rates is all 0" in found.message


class Twice(Rotary):
    """Two attentions with no layer between them, so that both lie in one segment."""

    def forward(self, x):
        return self.attend(super().forward(x))


class TwiceByTable(Twice):
    """Its positions start later, which no attention can tell. It has two steps too many."""

    def __init__(self):
        super().__init__()
        self.angle = nn.Module()
        self.angle.register_buffer("table", torch.arange(3, 9)[:, None] * self.rates)

    def forward(self, x):
        x = F.linear(x, self.weight, self.bias)[:, None]
        return self.attend(self.attend(x).erf().cumsum(-1))

    def angles(self):
        return self.angle.table


def test_a_table_is_not_blamed_for_values_that_parted_before_it_was_read():
    assert first_finding(Twice(), TwiceByTable()).cause != "buffer-differs"


def test_a_log_softmax_for_a_softmax_is_no_missing_step():
    found = first_finding(Between(lambda x: x.softmax(-1)), Between(lambda x: x.log_softmax(-1)))
    assert (found.cause, found.confirmed) == ("wrong-op", True), found
    assert "in the place of log_softmax" in found.message
