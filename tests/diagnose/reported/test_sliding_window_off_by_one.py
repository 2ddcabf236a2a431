"""A window of 2 means two keys in torch, and the token itself plus two more in the port.

The attention has rotary positions and grouped keys, and the batch has two pads. The report must
point at each attention and blame the mask.
"""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from torch import nn

from pytest_parity import Parity, transfer

pytestmark = pytest.mark.slow

WIDTH, HEADS, GROUPS, SIZE, WINDOW = 32, 4, 2, 8, 2
IDS = torch.tensor([[11, 3, 27, 8, 40, 19, 33, 6, 0, 0]])
REAL = IDS != 0


def rotate(x):
    angles = torch.arange(x.shape[-2])[:, None] * 1e4 ** (-torch.arange(0, SIZE, 2) / SIZE)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.k_proj = nn.Linear(WIDTH, GROUPS * SIZE, bias=False)
        self.v_proj = nn.Linear(WIDTH, GROUPS * SIZE, bias=False)
        self.o_proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, bias):
        q, k, v = (
            layer(x).unflatten(-1, (-1, SIZE)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        k, v = (t.repeat_interleave(HEADS // GROUPS, 1) for t in (rotate(k), v))
        weights = (rotate(q) @ k.mT / SIZE**0.5 + bias).softmax(-1)
        return self.o_proj((weights @ v).transpose(1, 2).flatten(2))


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(50, WIDTH)
        self.layers = nn.ModuleList([Attention(), Attention()])

    def forward(self, ids, real):
        back = torch.arange(ids.shape[1])[:, None] - torch.arange(ids.shape[1])
        allowed = (back >= 0) & (back < WINDOW) & real[:, None, None]
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = x + layer(x, torch.where(allowed, 0.0, -1e9))
        return x


class TorchMixer(nn.Module):
    def __init__(self, reach):
        super().__init__()
        self.reach = reach
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, GROUPS * SIZE, bias=False)
        self.value = nn.Linear(WIDTH, GROUPS * SIZE, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, real):
        b, t, _ = x.shape
        q, k, v = (
            f(x).view(b, t, -1, SIZE).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        band = torch.ones(t, t, dtype=torch.bool).tril().triu(-self.reach)
        y = F.scaled_dot_product_attention(
            rotate(q), rotate(k), v, band & real[:, None, None], enable_gqa=True
        )
        return self.out(y.transpose(1, 2).reshape(b, t, WIDTH))


class TorchPort(nn.Module):
    def __init__(self, reach):
        super().__init__()
        self.table = nn.Embedding(50, WIDTH)
        self.first, self.second = TorchMixer(reach), TorchMixer(reach)

    def forward(self, ids, real):
        x = self.table(ids)
        x = x + self.first(x, real)
        return x + self.second(x, real)


class FlaxMixer(nnx.Module):
    def __init__(self, reach, rngs):
        self.reach = reach
        self.query = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.key = nnx.Linear(WIDTH, GROUPS * SIZE, use_bias=False, rngs=rngs)
        self.value = nnx.Linear(WIDTH, GROUPS * SIZE, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x, real):
        b, t, _ = x.shape
        q, k, v = (f(x).reshape(b, t, -1, SIZE) for f in (self.query, self.key, self.value))
        angles = jnp.arange(t)[:, None, None] / 1e4 ** (jnp.arange(0, SIZE, 2) / SIZE)
        angles = jnp.concatenate([angles, angles], -1)
        q, k = (
            u * jnp.cos(angles)
            + jnp.concatenate([-u[..., SIZE // 2 :], u[..., : SIZE // 2]], -1) * jnp.sin(angles)
            for u in (q, k)
        )
        k, v = (jnp.repeat(u, HEADS // GROUPS, 2) for u in (k, v))
        band = jnp.triu(jnp.tril(jnp.ones((t, t), bool)), -self.reach)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / SIZE**0.5
        weights = jax.nn.softmax(jnp.where(band & real[:, None, None], scores, -1e9))
        return self.out(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(b, t, WIDTH))


class FlaxPort(nnx.Module):
    def __init__(self, reach):
        rngs = nnx.Rngs(0)
        self.table = nnx.Embed(50, WIDTH, rngs=rngs)
        self.first, self.second = FlaxMixer(reach, rngs), FlaxMixer(reach, rngs)

    def __call__(self, ids, real):
        x = self.table(ids)
        x = x + self.first(x, real)
        return x + self.second(x, real)


def bisect(kind, reach):
    torch.manual_seed(0)
    reference, port = Original().eval(), kind(reach)
    port.eval()
    transfer(reference, port)
    return Parity().bisect(reference, port, inputs=(IDS, REAL), mask=REAL)


ports = pytest.mark.parametrize("kind", [FlaxPort, TorchPort])


@ports
def test_the_correct_port_passes(kind):
    check = bisect(kind, WINDOW - 1)
    assert check.ok, check


@ports
def test_the_fault_is_placed(kind):
    check = bisect(kind, WINDOW)
    assert not check.ok
    assert [f.candidate for f in check.findings] == ["first", "second"], check


@ports
def test_the_cause_is_named(kind):
    check = bisect(kind, WINDOW)
    assert check.findings[0].cause == "mask", check
    assert "ahead" not in check.findings[0].message, "both sides are causal"
