"""One small transformer, built in ways that share no calls, shapes or names."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, DEPTH, VOCABULARY = 24, 3, 2, 50


def attend(queries, keys, values, visible=None, scale=None):
    parts = (part.unflatten(-1, (HEADS, -1)).transpose(-3, -2) for part in (queries, keys, values))
    return (
        F.scaled_dot_product_attention(*parts, visible, scale=scale).transpose(-3, -2).flatten(-2)
    )


class Stacked(nn.Module):
    """Every layer's weights in one stack, with Q, K and V fused. It takes one row at a time."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Parameter(torch.randn(VOCABULARY, WIDTH))
        self.gains = nn.Parameter(1 + 0.2 * torch.randn(DEPTH, WIDTH))
        self.fused = nn.Parameter(torch.randn(DEPTH, WIDTH, 3 * WIDTH) / WIDTH**0.5)
        self.merges = nn.Parameter(torch.randn(DEPTH, WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, ids, real):
        hidden = torch.zeros(*ids.shape, WIDTH)
        rows = [self.row(row[is_real]) for row, is_real in zip(ids, real)]
        return hidden.masked_scatter(real[..., None], torch.cat(rows))

    def row(self, ids):
        hidden = self.table[ids]
        for layer in range(DEPTH):
            normed = F.layer_norm(hidden, (WIDTH,), self.gains[layer])
            mixed = attend(*(normed @ self.fused[layer]).chunk(3, -1))
            hidden = hidden + mixed.tanh() @ self.merges[layer]
        return hidden


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.act = nn.Tanh()
        self.scale = None

    def forward(self, hidden, visible):
        normed = self.norm(hidden)
        mixed = attend(self.q(normed), self.k(normed), self.v(normed), visible, self.scale)
        return hidden + self.out(self.act(mixed))


class Unrolled(nn.Module):
    """A module for each layer. It takes the padded batch."""

    def __init__(self, stacked):
        super().__init__()
        self.words = nn.Embedding.from_pretrained(stacked.table.detach().clone(), freeze=False)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        for layer, block in enumerate(self.blocks):
            block.norm.weight.data = stacked.gains.data[layer].clone()
            block.out.weight.data = stacked.merges.data[layer].T.contiguous()
            for linear, part in zip(
                (block.q, block.k, block.v), stacked.fused.data[layer].chunk(3, 1)
            ):
                linear.weight.data = part.T.contiguous()

    def forward(self, ids, real):
        hidden = self.words(ids)
        for block in self.blocks:
            hidden = block(hidden, real[:, None, None, :])
        return hidden


def inputs():
    ids = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0))[:36].view(3, 12)
    return ids, torch.arange(12) < torch.tensor([[12], [9], [11]])


def exchange(one, other):
    first, second = copy.deepcopy(one.state_dict()), copy.deepcopy(other.state_dict())
    one.load_state_dict(second)
    other.load_state_dict(first)
