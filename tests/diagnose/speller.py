"""A small decoder, and a port of it in another style into which one named fault can be put."""

import math

import torch
from torch import nn
from torch.nn import functional as F

WORDS, WIDTH, HEADS, KV, HEAD, DEPTH = 50, 64, 4, 2, 16, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, eps=1e-3), nn.LayerNorm(WIDTH, eps=1e-3)
        self.q, self.o = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.k, self.v = nn.Linear(WIDTH, KV * HEAD), nn.Linear(WIDTH, KV * HEAD)
        self.up, self.down = nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH)
        self.register_buffer("rates", 2e4 ** (-torch.arange(0, HEAD, 2) / HEAD))

    def forward(self, x, real):
        h = self.norm1(x)
        q, k, v = (f(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        angles = torch.arange(x.shape[1])[:, None] * self.rates
        turn = torch.polar(torch.ones_like(angles), angles)
        q, k = (torch.complex(*t.chunk(2, -1)) * turn for t in (q, k))
        q, k = (torch.cat([t.real, t.imag], -1) for t in (q, k))
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril() & real[:, None, None]
        mixed = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(40, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)
        for name, weight in self.named_parameters():
            if "norm" in name:
                weight.data += 0.3 * torch.randn_like(weight)

    def forward(self, ids, real):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]) + 2)
        for block in self.blocks:
            x = block(x, real)
        return self.head(self.norm(x))


class Standardise(nn.Module):
    fault = None

    def __init__(self):
        super().__init__()
        self.g, self.b = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        var, mean = torch.var_mean(x, -1, keepdim=True, unbiased=self.fault == "unbiased")
        if self.fault == "epsilon-outside":
            return (x - mean) / (var.sqrt() + 1e-3) * self.g + self.b
        unit = (x - mean) * (var + (3e-4 if self.fault == "epsilon" else 1e-3)) ** -0.5
        return unit * (self.g + (self.fault == "one-plus-gain")) + self.b


class Storey(nn.Module):
    fault = None

    def __init__(self):
        super().__init__()
        self.a, self.b = Standardise(), Standardise()
        self.ask, self.tell = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.key, self.value = nn.Linear(WIDTH, KV * HEAD), nn.Linear(WIDTH, KV * HEAD)
        self.wide, self.thin = nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH)

    def rotate(self, x):
        base = 1e4 if self.fault == "base" else 2e4
        rates = torch.exp(-math.log(base) * torch.arange(0, HEAD, 2) / HEAD)
        angles = torch.outer(torch.arange(x.shape[2]), rates)
        if self.fault == "pairs":
            angles = angles.repeat_interleave(2, -1)
            other = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        else:
            angles = torch.cat([angles, angles], -1)
            other = torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1)
        return x * angles.cos() + other * angles.sin()

    def spread(self, x):
        rows, _, length, _ = x.shape
        if self.fault == "tiled":
            return x[:, None].expand(rows, 2, KV, length, HEAD).reshape(rows, HEADS, length, HEAD)
        return x[:, :, None].expand(rows, KV, 2, length, HEAD).reshape(rows, HEADS, length, HEAD)

    def forward(self, x, real):
        h, (rows, length, _) = self.a(x), x.shape
        q, k, v = (
            f(h).view(rows, length, -1, HEAD).transpose(1, 2)
            for f in (self.ask, self.key, self.value)
        )
        q = q if self.fault == "no-rotation" else self.rotate(q)
        k = k if self.fault in ("no-rotation", "keys-not-rotated") else self.rotate(k)
        scores = q @ self.spread(k).mT
        scores /= math.sqrt(WIDTH if self.fault == "scale" else HEAD)
        age = torch.arange(length)[:, None] - torch.arange(length)
        hidden = (age < 0) | (age >= (5 if self.fault == "window" else length))
        if self.fault == "not-causal":
            hidden = torch.zeros_like(hidden)
        scores = scores + (hidden | ~real[:, None, None]) * -1e9
        shares = scores.softmax(-1, dtype=torch.bfloat16 if self.fault == "coarse" else None)
        mixed = (shares.to(v.dtype) @ self.spread(v)).transpose(1, 2).reshape(x.shape)
        x = (h if self.fault == "residual" else x) + self.tell(mixed)
        h = self.wide(self.b(x))
        if self.fault == "strange":
            h = h.roll(5, -1).sin()
        elif self.fault == "gelu":
            h = 0.5 * h * (1 + torch.tanh(0.7978845608 * (h + 0.044715 * h**3)))
        else:
            h = h * 0.5 * (1 + torch.erf(h / math.sqrt(2)))
        if self.fault == "half":
            h = h.half().float()
        h = self.thin(F.dropout(h, 0.2, training=self.fault == "dropout"))
        return x + h + (self.thin.bias if self.fault == "bias-twice" else 0)


class Port(nn.Module):
    fault = None

    def __init__(self, original):
        super().__init__()
        self.tokens, self.slots = nn.Embedding(WORDS, WIDTH), nn.Embedding(40, WIDTH)
        self.tower = nn.ModuleList(Storey() for _ in range(DEPTH))
        self.last, self.guess = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)
        twins = [(self.tokens, original.words), (self.slots, original.places)]
        twins += [(self.last, original.norm), (self.guess, original.head)]
        for storey, block in zip(self.tower, original.blocks, strict=True):
            twins += zip(storey.children(), block.children(), strict=True)
        for ours, theirs in twins:
            for new, old in zip(ours.parameters(), theirs.parameters(), strict=True):
                new.data.copy_(old)

    def forward(self, ids, real):
        start = 0 if self.fault == "positions" else 2
        x = self.tokens(ids) + self.slots(torch.arange(ids.shape[1]) + start)
        for storey in self.tower:
            x = storey(x, real)
        return self.guess(x if self.fault == "no-norm" else self.last(x))


def pair():
    torch.manual_seed(0)
    original = Original().eval()
    ids = torch.randint(WORDS, (2, 11))
    return original, Port(original).eval(), (ids, torch.arange(11) < torch.tensor([[11], [8]]))
