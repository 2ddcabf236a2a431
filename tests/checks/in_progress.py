"""Small seeded models for `test_porting`, which a worker imports too."""

import torch
from torch import nn


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build().eval()


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = seeded(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
        self.eval()

    def forward(self, x):
        mean = self.encode(x)
        return self.decode(mean + torch.randn_like(mean) * torch.empty(1).uniform_().to(x.dtype))


class Pipeline:
    def __init__(self):
        self.first, last = seeded(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)))
        self.parts = {"last": last}

    def __call__(self, x):
        return self.parts["last"](self.first(x).tanh())


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = seeded(lambda: nn.Embedding(20, 20))

    def forward(self, tokens, state, total):
        state["sum"] = state.get("sum", 0) + self.embed(tokens[:, -1])
        state["steps"].append(tokens.item())
        state.pop("stale", None)
        total += 1
        return state["sum"]


class Stack(nn.Module):
    def __init__(self, depth=3, head=True, unwritten=False):
        super().__init__()
        self.embed, self.unwritten = nn.Embedding(20, 16), unwritten
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16), nn.LayerNorm(16))
            for _ in range(depth)
        )
        self.head = nn.Linear(16, 20) if head else None
        self.eval()

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        if self.unwritten:
            raise NotImplementedError
        return self.head(x) if self.head else x


def builders():
    return {each.__name__: each for each in (Sampler, Pipeline, Decoder)}
