"""A small language model and a port of it. The environment variable FAULT plants a fault."""

import os

import torch
from torch import nn

VOCABULARY, WIDTH = 11, 8


def filled(model):
    """Weights that are the same bits on every machine and in every release."""
    for number, weight in enumerate(model.parameters(), 3):
        steps = torch.arange(weight.numel()) + number
        weight.data = ((steps * steps * 37 + steps * number * 11) % 97 - 48).view_as(weight) / 83
    return model.eval()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.fc1 = nn.Linear(WIDTH, 2 * WIDTH)
        self.gelu = nn.GELU()
        self.fc2 = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.fc2(self.gelu(self.fc1(self.norm(x))))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.out = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens).cumsum(1)
        for block in self.blocks:
            x = block(x)
        return {"logits": self.out(x), "hidden": x}


class Layer(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.ln = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.act = nn.GELU("tanh" if fault == "activation" else "none")
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.fault = fault

    def forward(self, x):
        inner = self.ln(x.detach() if self.fault == "detach" else x)
        return x + self.down(self.act(self.up(inner)))


class Port(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList([Layer(None), Layer(fault)])
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.table(tokens).cumsum(1)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def reference():
    if os.environ.get("NO_REFERENCE"):
        raise RuntimeError("the reference was loaded")
    return filled(Reference())


def port():
    fault = os.environ.get("FAULT")
    model = filled(Port(fault))
    if fault == "weight":
        model.layers[1].up.weight.data[3] *= 1.01
    return model.bfloat16() if os.environ.get("HALF") else model
