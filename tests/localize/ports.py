"""Small torch models, and ports of them with other names, for the tests of `bisect`."""

import copy
import math

import torch
from torch import nn
from torch.nn import functional as F

from pytest_parity import Parity

WIDTH, HEADS = 32, 4


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


X = noise(2, 7, WIDTH)


def seeded(make, *args, seed=0, **kwargs):
    """A model in eval mode with no weight left at its default, which would hide a branch."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = make(*args, **kwargs).eval()
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1 and tensor.is_floating_point():
                shift = 0.0 if "var" in name else 0.2  # a variance only grows
                tensor += torch.rand_like(tensor) * 0.4 - shift
    return model


def bisect(reference, candidate, inputs=X, **how):
    return Parity().bisect(reference, candidate, inputs=inputs, **how)


def places(check):
    return [finding.candidate for finding in check.findings]


def fill(target, source):
    """Copy weights in the order in which they were declared."""
    names = zip(target.state_dict(), source.state_dict().values(), strict=True)
    target.load_state_dict(dict(names))
    return target.eval()


def scaled(model, path, factor=1.01):
    model.get_submodule(path).weight.data *= factor
    return model


def attend(q, k, v, real=None, scale=None):
    q, k, v = (x.unflatten(-1, (HEADS, -1)).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.transpose(-1, -2) * (scale or 1 / math.sqrt(q.shape[-1]))
    if real is not None:
        scores = scores.masked_fill(~real[:, None, None], torch.finfo(scores.dtype).min)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x, real):
        h = self.norm1(x)
        x = x + self.o(attend(self.q(h), self.k(h), self.v(h), real))
        return x + self.mlp(self.norm2(x))


class Encoder(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x, real=None):
        for layer in self.layers:
            x = layer(x, real)
        return self.head(x)


class Mixer(nn.Module):
    scale = None

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.merge = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, real):
        q, k, v = (f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in [*self.children()][:3])
        mask = None if real is None else real[:, None, None]
        mixed = F.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
        return self.merge(mixed.transpose(1, 2).flatten(2))


class Feed(nn.Module):
    approximate = "none"

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)

    def forward(self, x):
        return self.down(F.gelu(self.up(x), approximate=self.approximate))


class Storey(nn.Module):
    def __init__(self):
        super().__init__()
        self.pre_mix, self.mix = nn.LayerNorm(WIDTH), Mixer()
        self.pre_feed, self.feed = nn.LayerNorm(WIDTH), Feed()

    def forward(self, x, real):
        x = x + self.mix(self.pre_mix(x), real)
        return x + self.feed(self.pre_feed(x))


class Tower(nn.Module):
    """`Encoder` as another team would write it."""

    padding = None  # what padded positions are overwritten with

    def __init__(self, depth=3):
        super().__init__()
        self.tower = nn.ModuleList(Storey() for _ in range(depth))
        self.out = nn.Linear(WIDTH, 10)

    def forward(self, x, real=None):
        for storey in self.tower:
            if self.padding is not None:
                x = x.masked_fill(~real[..., None], self.padding)
            x = storey(x, real)
        return self.out(x)


def encoders(depth=3):
    reference = seeded(Encoder, depth)
    return reference, fill(seeded(Tower, depth), reference)


def convolutional(inplace=False):
    def unit(fan_in, fan_out):
        return nn.Conv2d(fan_in, fan_out, 3, padding=1), nn.BatchNorm2d(fan_out), nn.ReLU(inplace)

    return seeded(
        lambda: nn.Sequential(
            *unit(3, 8), *unit(8, 8), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 12)
        )
    )


def folded(model):
    """A `Sequential` with each BatchNorm folded into the convolution before it."""
    layers = []
    for layer in copy.deepcopy(model):
        is_norm = isinstance(layer, nn.BatchNorm2d)
        layers.append(nn.utils.fuse_conv_bn_eval(layers.pop(), layer) if is_norm else layer)
    return nn.Sequential(*layers).eval()


class Calling(nn.Module):
    """`Calling(lambda m, x: m.b(m.a(x)), a=..., b=...)`: copies of the parts, and a forward."""

    def __init__(self, code, **parts):
        super().__init__()
        self.code = code
        for name, part in copy.deepcopy(parts).items():
            setattr(self, name, part)
        self.eval()

    def forward(self, *args):
        return self.code(self, *args)


def linears(names):
    """A square layer for each name, with values that no other layer has."""
    return {name: seeded(nn.Linear, WIDTH, WIDTH, seed=ord(name[0])) for name in names}


def reference():
    return encoders()[0]


def candidate():
    return encoders()[1]


def faulty_candidate():
    model = scaled(candidate(), "tower.0.mix.value")
    model.tower[2].feed.approximate = "tanh"
    return model
