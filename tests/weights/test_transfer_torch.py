import copy

import numpy as np
import pytest
import torch
from torch import nn

from pytest_parity import UsageError, transfer
from pytest_parity.checks.weights import weights


class Gated(nn.Module):
    """Two parallel layers of one shape, declared in the order given."""

    def __init__(self, gate, value, *, declared=1):
        super().__init__()
        self.names = gate, value
        for name in self.names[::declared]:
            setattr(self, name, nn.Linear(6, 6))

    def forward(self, x):
        return getattr(self, self.names[0])(x).sigmoid() * getattr(self, self.names[1])(x)


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        for i in reversed(range(len(self.stack))):
            x = self.stack[i](x)
            if x.ndim > 5:
                raise ValueError("a branch on the input, which stops a tracer")
        return x


def chain(count=3):
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(count)))


@pytest.fixture
def agree(normal):
    def check(source, target, shape=(2, 6), rules=None):
        found = transfer(source, target.eval(), rules=rules)
        x = normal(*shape)
        torch.testing.assert_close(target(x), source(x))
        assert weights(source, target, rules=rules).ok and weights(target, source).ok
        return found

    return check


def test_the_order_of_calls_beats_the_order_of_declaration(seeded, agree):
    assert agree(seeded(Gated("gate", "up")), nn.Sequential(Gated("w_gate", "w_up", declared=-1)))
    source = nn.Sequential(nn.Identity(), nn.Sequential(), *seeded(chain()))
    assert agree(source, Backwards())["stack.2.weight"] == ("2.weight",)


def test_a_sequential_that_gained_a_layer_is_not_paired_by_name(seeded, agree):
    first, second, third = chain()
    agree(seeded(chain()), nn.Sequential(first, nn.Dropout(), second, third))


def test_the_map_prints_as_a_table(seeded):
    lines = str(transfer(seeded(chain(1)), nn.ModuleDict({"fc": nn.Linear(6, 6).half()}))).split(
        "\n"
    )
    assert lines[0].split() == ["target", "shape", "source", "layout", "paired", "by"]
    assert lines[1].split()[:4] == ["fc.weight", "(6,", "6)", "0.weight"]
    assert "2 cast to another dtype" in lines[3]


def test_parallel_layers_with_unrelated_names_need_the_printed_rule(seeded, agree, suggested):
    source, target = seeded(Gated("w1", "w3")), Gated("gate_proj", "up_proj")
    before = copy.deepcopy(target)
    with pytest.raises(UsageError, match="parallel branches") as error:
        transfer(source, target)
    assert weights(before, target).ok
    assert suggested(error) == {"gate_proj.weight": "w1.weight", "up_proj.weight": "w3.weight"}
    agree(source, target, rules=suggested(error))
    agree(source, Gated("gate_proj", "up_proj", declared=-1), rules={"up_proj": "w3"})


def test_a_weight_with_no_place_is_refused_until_a_rule_says_so(seeded):
    biased, plain = seeded(nn.Linear(6, 4)), nn.Linear(6, 4, bias=False)
    for source, target, rules in (
        (biased, plain, {None: ["bias"]}),
        (plain, biased, {"bias": None}),
    ):
        with pytest.raises(UsageError, match="bias") as error:
            transfer(source, target)
        assert "rules={" not in str(error.value)
        assert list(transfer(source, target, rules=rules)) == ["weight"]


def test_a_buffer_of_one_side_is_noted_and_does_not_stop_a_transfer(seeded):
    source = seeded(chain(1))
    source.register_buffer("mask", torch.ones(3, 3))
    assert "1 not copied: mask" in str(transfer(source, chain(1)))


def test_a_target_with_no_values_is_refused():
    with pytest.raises(UsageError, match="meta device"):
        transfer(nn.Linear(2, 2), nn.Linear(2, 2, device="meta"))
    with pytest.raises(UsageError, match="call it once first"):
        transfer(nn.Linear(2, 2), nn.LazyLinear(2))


def test_a_function_fuses_weights(seeded):
    source, target = seeded(Gated("a", "b")), nn.Linear(6, 12)
    rules = {
        role: ([f"a.{role}", f"b.{role}"], lambda a, b: np.concatenate([a, b]))
        for role in ("weight", "bias")
    }
    transfer(source, target, rules=rules)
    assert torch.equal(target.weight, torch.cat([source.a.weight, source.b.weight]))
    assert weights(source, target).ok and weights(source, target, rules=rules).ok


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"2.wieght": "2.weight"}, "did you mean '2.weight'"),
        ({"2.weight": "9.weight"}, "the source has no weight '9.weight'"),
        ({"2.weight": "2.bias"}, "cannot be copied from"),
        ({"2.bias": ("2.bias", lambda b: b[:1])}, r"returned float32 \(1,\)"),
        ({"2.bias": ("2.bias", lambda b: None)}, "returned object"),
        ({"2.bias": ("2.bias", lambda b: b.permute(0))}, "raised AttributeError"),
        ({"2.bias": ("2.bias", lambda b: b.astype(float) * 1e300)}, "do not fit its dtype"),
        ({"2.bias": ["1.bias", "2.bias"]}, "is not one of"),
        (["2.bias"], "give a dict"),
    ],
)
def test_a_bad_rule_is_refused_before_anything_is_written(seeded, rules, cause):
    before = copy.deepcopy(target := chain())
    with pytest.raises(UsageError, match=cause):
        transfer(seeded(chain()), target, rules=rules)
    assert weights(before, target).ok


def test_weight_norm_on_either_side(seeded, agree):
    def normed():
        return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 4, 3)))

    agree(seeded(normed()), nn.Sequential(nn.Conv1d(6, 4, 3)), (2, 6, 5))
    agree(seeded(nn.Sequential(nn.Conv1d(6, 4, 3))), normed(), (2, 6, 5))
    agree(seeded(normed()), normed(), (2, 6, 5))


def test_a_tied_target_cannot_take_two_values(seeded):
    def language_model(tied):
        model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
        model[1].weight = model[int(not tied)].weight
        return model

    source, untied = seeded(language_model(True)), language_model(False)
    transfer(source, untied)
    assert torch.equal(untied[1].weight, source[0].weight)
    transfer(source, nn.Embedding(9, 4))
    with pytest.raises(UsageError, match="ties '1.weight' to '0.weight'"):
        transfer(seeded(untied), source)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.wv, self.wo, self.wk, self.wq = (nn.Linear(6, 6) for _ in range(4))

    def forward(self, x):
        q, k, v = self.wq(x), self.wk(x), self.wv(x)
        return self.wo(nn.functional.scaled_dot_product_attention(q, k, v))


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 1)

    def forward(self, x):
        return self.attention(x, x, x)[0]


def stack(block):
    return nn.Sequential(block(), block())


def test_multihead_attention_is_split_and_fused(seeded, agree):
    agree(seeded(stack(Fused)), stack(Projections))
    agree(seeded(stack(Projections)), stack(Fused))


def gradients(model, x):
    model(x).square().sum().backward()
    return {name: weight.grad.numpy() for name, weight in model.named_parameters()}


def test_gradients_are_carried_through_the_map(seeded, normal, carry):
    source, target, x = seeded(stack(Projections)), stack(Fused), normal(3, 6)
    transfer(source, target)
    carried = carry(source, target, gradients(source, x))
    expected = gradients(target, x)
    assert carried.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(carried[name], expected[name], atol=1e-5)


def test_gradients_are_carried_into_a_layer_that_only_values_show_to_be_fused(
    seeded, normal, carry
):
    source, target = seeded(Gated("a", "b")), nn.Linear(6, 12)
    target.weight.data = torch.cat([source.b.weight, source.a.weight]).detach()
    target.bias.data = torch.cat([source.b.bias, source.a.bias]).detach()
    given = gradients(source, normal(3, 6))
    carried = carry(source, target, given)
    np.testing.assert_array_equal(
        carried["weight"], np.vstack([given["b.weight"], given["a.weight"]])
    )
    assert carried.keys() == {"weight", "bias"}
