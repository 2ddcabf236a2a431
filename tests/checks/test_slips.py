"""A first-time user's slips in calling a check, and what each is answered with."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

from pytest_parity import Parity, UsageError

X = torch.ones(2, 3)


class Defaulting(nn.Linear):
    def forward(self, x=None):
        return super().forward(x.float())


def models(kind=nn.Linear):
    return kind(3, 3), kind(3, 3)


@pytest.mark.parametrize(
    "check",
    [
        lambda parity: parity.bisect(*models()),
        lambda parity: parity.bisect(*models(Defaulting)),
        lambda parity: parity.bisect(*models(), ref_call=lambda m, x: m(x)),
        lambda parity: parity.stage("x", *models()),
        lambda parity: parity.stage("x", lambda: X, lambda x: x),
        lambda parity: parity.gradients(*models()),
    ],
)
def test_forgotten_inputs(check):
    with pytest.raises(UsageError, match=r"^no inputs: call parity.inputs\(...\) or pass inputs=$"):
        check(Parity())


def test_a_type_error_in_code_that_needs_no_inputs_is_that_codes_own():
    check = Parity().stage("x", lambda: nn.Linear(3), lambda: nn.Linear(3))
    assert not check and "both sides raised the same TypeError" in str(check)


@pytest.mark.parametrize(
    ("check", "name"),
    [("bisect", "ref_call"), ("bisect", "cand_call"), ("gradients", "cand_loss")],
)
def test_a_call_that_does_not_take_the_model(check, name):
    with pytest.raises(UsageError, match=rf"^{name} takes \(model, \*inputs\).*are \(x\)$"):
        getattr(Parity(), check)(*models(), inputs=X, **{name: lambda x: x})


def test_a_call_that_lacks_a_keyword_is_told_which():
    with pytest.raises(UsageError, match=r"given \(model, pixels=\)"):
        Parity().bisect(*models(), inputs={"pixels": X}, ref_call=lambda m, x: m(x))


def with_attributes(**fields):
    output = OrderedDict(fields)
    vars(output).update(fields)
    return output


@pytest.mark.parametrize(
    ("wrap", "pick"),
    [
        (lambda y: with_attributes(pooled=y[0], states=y), ".states"),
        (lambda y: {"pooled": y[0], "values": y}, "['values']"),
        (lambda y: with_attributes(**{"254": y}), "['254']"),
        (lambda y: (y[0], y), "[1]"),
    ],
)
@pytest.mark.parametrize("name", ["ref_call", "cand_call"])
def test_several_outputs_against_one_are_answered_with_the_one_to_pick(wrap, pick, name):
    check = Parity().bisect(*models(), inputs=X, **{name: lambda m, x: wrap(m(x))})
    assert not check
    assert check.findings[-1].message.endswith(f"pick one, as in {name}=lambda m, x: m(x){pick}")
