"""A small language model and a port of it. The recordings were made from it, so it may not change.

The environment variable FAULT plants a fault in the port, and NO_REFERENCE hides the reference.
"""

import os

import numpy as np
import torch
from torch import nn

VOCABULARY, WIDTH, INNER = 7, 6, 8


def numbers(shape, start):
    """The same bits on every machine: whole numbers over a power of two, too fine for 16 bits."""
    steps = np.arange(int(np.prod(shape)), dtype="int64") + start
    whole = (steps * steps * 3701 + steps * start * 1103) % 9973 - 4986
    return (whole / 8192).astype("float32").reshape(shape)


def filled(model):
    for start, weight in enumerate(model.parameters(), 3):
        weight.data = torch.from_numpy(numbers(tuple(weight.shape), start))
    return model.eval()


def has_fault(name):
    return os.environ.get("FAULT") == name


def refuse_if_hidden():
    if os.environ.get("NO_REFERENCE"):
        raise RuntimeError("the reference was loaded")


class Cache:
    """An output that is no container, so a check has to ask for its attributes."""

    def __init__(self, hidden):
        self.hidden = hidden


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.fc1 = nn.Linear(WIDTH, INNER)
        self.gelu = nn.GELU()
        self.fc2 = nn.Linear(INNER, WIDTH)

    def forward(self, x):
        return x + self.fc2(self.gelu(self.fc1(self.norm(x))))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.block = Block()

    def forward(self, tokens):
        return self.block(self.embed(tokens).cumsum(1))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()
        self.out = nn.Linear(WIDTH, VOCABULARY)
        self.width, self.depth = WIDTH, 1

    def forward(self, tokens):
        return self.out(self.encoder(tokens))

    def features(self, tokens):
        hidden = self.encoder(tokens)
        return {"pooled": hidden.mean(1), "cache": Cache(hidden)}

    def centred(self, tokens):
        """Each row depends on the others."""
        logits = self(tokens)
        return logits - logits.mean(0)

    def sample(self, tokens):
        logits = self(tokens)
        return logits + torch.rand(logits.shape, dtype=torch.float32)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, INNER)
        self.act = nn.GELU("tanh" if has_fault("activation") else "none")
        self.down = nn.Linear(INNER, WIDTH)
        self.detaches = has_fault("detach")

    def forward(self, x):
        inner = self.ln(x.detach() if self.detaches else x)
        return x + self.down(self.act(self.up(inner)))


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.layer = Layer()

    def forward(self, tokens):
        return self.layer(self.table(tokens).cumsum(1))


class Port(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = Body()
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.body(tokens))

    def features(self, tokens):
        hidden = self.body(tokens)
        return {"pooled": hidden.mean(1), "cache": Cache(hidden)}

    def sample(self, tokens):
        logits = self(tokens)
        return logits + torch.rand(logits.shape, dtype=torch.float32)


def reference(dtype="float32"):
    refuse_if_hidden()
    return filled(Reference()).to(getattr(torch, dtype))


def port(dtype="float32"):
    model = filled(Port())
    if has_fault("weight"):
        model.body.layer.up.weight.data[3] *= 1.5
    return model.to(getattr(torch, dtype))


def save(model, folder):
    torch.save(dict(model.state_dict()), os.path.join(folder, "weights.pt"))


def load(folder):
    model = Reference().eval()
    model.load_state_dict(torch.load(os.path.join(folder, "weights.pt")))
    if has_fault("weight"):
        model.out.bias.data.zero_()
    return model


def logits(model, tokens):
    return model(tokens)


def energy(model, tokens):
    return model(tokens).square().mean()
