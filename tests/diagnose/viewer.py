"""A small vision transformer, into which named faults can be put."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS = 24, 4


class Look(nn.Module):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def split(self, x):
        rows, length, _ = x.shape
        if "split" in self.faults:
            return x.view(rows, HEADS, length, -1)
        x = x.view(rows, length, 2 if "heads" in self.faults else HEADS, -1)
        return x if "time-first" in self.faults else x.transpose(1, 2)

    def forward(self, x):
        q, k, v = (self.split(each(x)) for each in (self.q, self.k, self.v))
        if "rolled" in self.faults:
            q = q.roll(1, 1)
        if "time-first" in self.faults:
            return self.o(F.scaled_dot_product_attention(q, k, v).flatten(2))
        scores = q @ k.mT * (1 if "unscaled" in self.faults else q.shape[-1] ** -0.5)
        if "causal" in self.faults:
            scores = scores + torch.full_like(scores, -1e9).triu(1)
        mixed = scores.softmax(-2 if "softmax" in self.faults else -1) @ v
        return self.o((mixed if "merge" in self.faults else mixed.transpose(1, 2)).reshape(x.shape))


class Viewer(nn.Module):
    def __init__(self, *faults, hidden=40):
        super().__init__()
        self.faults = faults
        self.patches = nn.Conv2d(3, WIDTH, 3, 2)
        self.first, self.look, self.second = nn.LayerNorm(WIDTH), Look(faults), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH))
        self.last = nn.RMSNorm(WIDTH, 1e-5) if "rms" in faults else nn.LayerNorm(WIDTH)
        self.second.eps = 1e-3 if "epsilon" in faults else 1e-5
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, images):
        if "normalised" in self.faults:
            images = (images - torch.tensor([0.5, 0.4, 0.3])[:, None, None]) / 0.25
        margins = (0, 1, 0, 1) if "same" in self.faults else (1, 1, 1, 1)
        images = F.pad(images, margins, "reflect" if "reflect" in self.faults else "constant")
        x = F.conv2d(images, self.patches.weight, self.patches.bias, 2).flatten(2).mT
        x = x + self.look(self.first(x))
        fed = self.mlp((self.first if "norm-reused" in self.faults else self.second)(x))
        x = self.last(x + (fed / 2 if "halved" in self.faults else fed))
        if "mean" in self.faults:
            return self.head(x.mean(1))
        return self.head(x[:, -1 if "last-token" in self.faults else 0])


def pair(*faults, **sizes):
    """The port has each of the original's weights that fits."""
    torch.manual_seed(0)
    original, port = Viewer().eval(), Viewer(*faults, **sizes).eval()
    theirs = port.state_dict()
    for name, weight in original.state_dict().items():
        weight += 0.3 * torch.randn_like(weight)
        if name in theirs and theirs[name].shape == weight.shape:
            theirs[name].copy_(weight)
    return original, port, torch.rand(3, 3, 6, 6)
