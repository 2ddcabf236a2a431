"""What a search says of ports that are half written, are given other ids, or have other masks."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.localize.ports import WIDTH, Calling, attend, bisect, linears, places, scaled, seeded


class TestAFusedProjection:
    @staticmethod
    def pair(code):
        """A reference with Q, K and V apart, and a port with the three in `qkv`."""
        parts = linears("aqkvo")

        def apart(m, x):
            h = m.a(x).relu()
            return m.o(attend(m.q(h), m.k(h), m.v(h)))

        qkv = nn.Linear(WIDTH, 3 * WIDTH)
        qkv.weight.data = torch.cat([parts[name].weight for name in "qkv"]).detach()
        qkv.bias.data = torch.cat([parts[name].bias for name in "qkv"]).detach()
        return Calling(apart, **parts), Calling(code, a=parts["a"], qkv=qkv, o=parts["o"])

    @pytest.mark.parametrize(
        "code",
        [
            lambda m, x: m.o(attend(*m.qkv(m.a(x).relu()).chunk(3, -1), scale=1.0)),
            lambda m, x: m.o(attend(*m.qkv(m.a(x).abs()).chunk(3, -1))),
        ],
        ids=["fault after it", "fault before it"],
    )
    def test_its_parts_are_not_said_to_be_unwritten(self, code):
        check = bisect(*self.pair(code))
        assert len(check.findings) == 1 and "agrees through" not in str(check), check

    def test_a_port_that_ends_with_it_is_told_what_follows_its_last_part(self):
        check = bisect(*self.pair(lambda m, x: m.qkv(m.a(x).relu())))
        assert check.findings[0].message.endswith("next in the reference: o (Linear)"), check


@pytest.mark.parametrize(
    ("cand_ids", "words"),
    [
        ([1, 3, 9, 4, 7], "the candidate has 1 token more, at the front"),
        ([3, 9, 4, 7, 2, 2], "the candidate has 2 tokens more, at the end"),
        ([9, 4, 7], "the reference has 1 token more, at the front"),
        ([5, 6], "the reference's have the shape (1, 4), and the candidate's (1, 2)"),
    ],
)
def test_ids_of_another_length(cand_ids, words):
    reference = seeded(lambda: nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8)))
    check = bisect(
        reference,
        copy.deepcopy(reference),
        torch.tensor([[3, 9, 4, 7]]),
        cand_call=lambda model, _: model(torch.tensor([cand_ids])),
    )
    assert check.findings[0].cause == "shape" and words in check.findings[0].message, check


def test_a_mask_with_another_fill_is_no_second_fault():
    def masked(fill):
        def forward(m, x):
            return m.out(m.inner(x, torch.full((7, 7), fill).triu(1)))

        def inner(m, x, mask):
            return (m.q(x) @ x.mT / 8 + mask).softmax(-1) @ x

        return Calling(forward, inner=Calling(inner, **linears("q")), **linears(["out"]))

    assert places(bisect(masked(-1e9), scaled(masked(-1e30), "out"))) == ["out"]


def test_a_place_over_the_given_tolerance_is_a_fault_though_the_outputs_are_within_it():
    def model(activation):
        return Calling(lambda m, x: m.b(activation(m.a(x))) / 1e4, **linears("ab"))

    check = bisect(model(F.gelu), model(F.relu), atol=1e-3)
    assert all(row.ok for row in check.rows) and places(check) == ["b"], check


def test_other_values_in_a_layer_that_never_ran_are_a_caveat():
    reference = Calling(lambda m, x: m.a(x), **linears("ab"))
    check = bisect(reference, scaled(copy.deepcopy(reference), "b"))
    assert check and any("b.weight" in caveat for caveat in check.caveats), check
