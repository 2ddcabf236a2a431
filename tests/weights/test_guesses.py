"""The rules that a refused transfer suggests are right, or absent."""

import pytest
import torch
from torch import nn

from pytest_parity import UsageError, transfer


class Block(nn.Module):
    """`fused` names the one layer that holds query, key and value, and spells their order."""

    def __init__(self, fused, scales):
        super().__init__()
        self.fused, self.scales = fused, scales
        self.norm = nn.LayerNorm(4)
        for name in [fused] if fused else ["value", "query", "key"]:
            setattr(self, name, nn.Linear(4, 12 if fused else 4))
        self.out = nn.Linear(4, 4)
        for name in scales:
            setattr(self, name, nn.Parameter(torch.ones(4)))

    def forward(self, x):
        h = self.norm(x)
        if self.fused:
            parts = dict(zip(self.fused, getattr(self, self.fused)(h).chunk(3, -1)))
        else:
            parts = {"q": self.query(h), "k": self.key(h), "v": self.value(h)}
        h = self.out(nn.functional.scaled_dot_product_attention(*map(parts.get, "qkv")))
        return x * getattr(self, self.scales[0]) + h * getattr(self, self.scales[1])


def model(fused, scales, *, token=False):
    net = nn.Sequential(*(Block(fused, scales) for _ in range(3)))
    if token:
        net.mask_token = nn.Parameter(torch.zeros(1, 4))
    return nn.Sequential(net) if fused else net


def refused(source, target):
    with pytest.raises(UsageError) as error:
        transfer(source, target)
    return error


@pytest.mark.parametrize(("ours", "theirs"), [("", "qkv"), ("", "kvq"), ("vqk", "")])
def test_the_guesses_make_a_fused_port_agree(seeded, suggested, normal, ours, theirs):
    source, target = seeded(model(ours, ["ls1", "ls2"], token=True)), model(theirs, ["g_a", "g_b"])
    rules = suggested(refused(source, target))
    assert None not in rules
    transfer(source, target, rules=rules | {None: ["*mask_token"]})
    x = normal(2, 5, 4)
    torch.testing.assert_close(target(x), source(x))


def test_nothing_is_guessed_where_nothing_supports_a_guess():
    source = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("red", "green", "blue", "last")})
    target = nn.ModuleDict({"all": nn.Linear(4, 12), "end": nn.Linear(4, 4)})
    message = str(refused(source, target).value)
    assert "all.weight" in message and "differ in number" in message
    assert "  rules={" not in message and "add rules=" in message
