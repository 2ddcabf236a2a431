"""Mistakes that leave no wrong operation on their own line, and are cited all the same."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_parity import Parity

WIDTH, LENGTH = 8, 5
X = torch.randn(3, LENGTH, WIDTH, generator=torch.Generator().manual_seed(1))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, mask=None):
        return attend(self.query(x), self.key(x), self.value(x), mask)


def attend(query, key, value, mask):
    scores = query @ key.mT
    if mask is not None:
        scores = scores + mask
    return scores.softmax(-1) @ value


class Scaling(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x * self.gain


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = Attention(), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)
        nn.init.normal_(self.norm.weight)

    def forward(self, x, mask=None):
        x = self.norm(x + self.attention(x, mask))
        return x + self.down(self.up(x).tanh())


class Model(nn.Module):
    def __init__(self, block=Block, attention=Attention):
        super().__init__()
        self.first, self.scaling = nn.Linear(WIDTH, WIDTH), Scaling(1.5)
        self.blocks = nn.ModuleList([block()])
        self.blocks[0].attention = attention()

    def forward(self, x):
        x = self.scaling(self.first(x))
        for block in self.blocks:
            x = block(x, future_mask())
        return x


def future_mask():
    return torch.full((LENGTH, LENGTH), -1e9).triu(1)


def bisect(candidate):
    torch.manual_seed(0)
    reference = Model().eval()
    candidate.load_state_dict(reference.state_dict())
    return Parity().bisect(reference, candidate.eval(), inputs=X)


class PassingAnother(Model):
    def forward(self, x):
        x = self.scaling(self.first(x))
        causal_mask, cache = future_mask(), None  # noqa: F841
        for block in self.blocks:
            x = block(
                x,
                mask=cache,  # here
            )
        return x


class NotPassing(Block):
    def forward(self, x, mask=None):
        attended = self.attention(x)  # here
        x = self.norm(x + attended)
        return x + self.down(self.up(x).tanh())


class MakingAnotherMask(Model):
    def forward(self, x):
        x = self.scaling(self.first(x))
        mask = torch.triu(
            torch.full((LENGTH, LENGTH), -1e9),
            diagonal=2,  # here
        )
        for block in self.blocks:
            x = block(x, mask)
        return x


class MaskingInTraining(Model):
    def forward(self, x):
        mask = None
        if self.training:  # here
            mask = future_mask()
        x = self.scaling(self.first(x))
        return self.blocks[0](x, mask)


class KeysForValues(Attention):
    def forward(self, x, mask=None):
        query, key, value = self.query(x), self.key(x), self.value(x)  # noqa: F841
        return attend(
            query,
            key,
            key,  # here
            mask,
        )


class Skipping(Model):
    def forward(self, x):
        x = self.scaling(self.first(x))
        for block in self.blocks:
            if self.training:  # here
                x = block(x, future_mask())
        return x


class StaleResidual(Block):
    def forward(self, x, mask=None):
        residual = x
        x = residual + self.attention(x, mask)
        x = self.norm(x)  # here
        x = self.up(x).tanh()
        x = self.down(x)
        return residual + x


class LateNorm(Block):
    def forward(self, x, mask=None):
        x = x + self.attention(x, mask)
        residual = x
        x = self.norm(x)  # here
        x = self.up(x).tanh()
        x = self.down(x)
        return residual + x


class OtherGain(Model):
    def __init__(self):
        super().__init__()
        gain = 2.5  # here
        self.scaling = Scaling(gain)

    def forward(self, x):
        x = self.scaling(self.first(x))
        return self.blocks[0](x, future_mask())


class Untransposed(Model):
    def forward(self, x):
        x = x.transpose(1, 1)  # here
        x = self.first(x)
        x = self.scaling(x)
        x = batch_first(x)
        return self.blocks[0](x, future_mask())


def batch_first(x):
    x = x.reshape(LENGTH, -1, WIDTH)
    return x.transpose(0, 1)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(PassingAnother, id="another variable for a mask"),
        pytest.param(lambda: Model(NotPassing), id="a mask that is not passed down"),
        pytest.param(MaskingInTraining, id="a mask that is never made"),
        pytest.param(MakingAnotherMask, id="a number in a mask"),
        pytest.param(lambda: Model(attention=KeysForValues), id="one argument among several"),
        pytest.param(Skipping, id="a layer that is never called"),
        pytest.param(lambda: Model(StaleResidual), id="a residual that is not taken again"),
        pytest.param(lambda: Model(LateNorm), id="a norm after the residual is taken"),
        pytest.param(OtherGain, id="a number that a constructor is given"),
        pytest.param(Untransposed, id="a transpose that does nothing"),
    ],
)
def test_the_line_of_the_mistake_is_in_the_report(build):
    check = bisect(build())
    assert "# here" in " ".join(str(check).split()), check


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = WIDTH**-0.5

    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x.sin())


class Spelled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = WIDTH**-0.5
        self.dropout = 0.0

    def forward(self, x):
        values = x.cos()
        return F.scaled_dot_product_attention(x, x, values, None, self.dropout, scale=self.scale)


def test_a_setting_that_nothing_points_at_is_not_cited():
    (finding,) = Parity().bisect(Fused().eval(), Spelled().eval(), inputs=X).findings
    texts = [line.text for line in finding.lines]
    assert "values = x.cos()" in texts
    assert not [text for text in texts if text.startswith("self.")]
