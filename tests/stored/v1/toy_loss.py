"""The model that the recording of own_loss_checks.py was made from. It may not change."""

import os

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.out = nn.Embedding(11, 8), nn.Linear(8, 11)

    def forward(self, tokens):
        return self.out(self.embed(tokens).tanh()).logsumexp(-1).mean()


def reference():
    assert not os.environ.get("NO_REFERENCE")
    return Model()


def port():
    """It rounds otherwise, so that a check needs the reference's reruns."""
    model = Model()
    model.embed.weight.data = model.embed.weight.data.nextafter(torch.tensor(9.0))
    model.out.weight.data *= 1.01 if os.environ.get("FAULT") else 1
    return model
