"""A model that every torch from 1.9 on can build, with the same weights in each."""

import numpy as np
import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(8, 12), nn.LayerNorm(12)
        self.router, self.head = nn.Linear(12, 4), nn.Linear(12, 5)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        x = self.norm(self.first(x))
        share = self.router(x).topk(2).values.sum(-1, keepdim=True)
        return self.head(x * share) * self.calls


def tagger():
    model, random = Tagger(), np.random.RandomState(0)
    for weight in model.parameters():
        weight.data.copy_(torch.tensor(random.uniform(-1, 1, weight.shape)))
    return model.eval()


def loss(model, x):
    return model(x).square().mean()
