"""One mixture of experts, written in the ways that libraries write it."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, INNER, EXPERTS, WORDS = 32, 48, 6, 200


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.act, self.down = nn.SiLU(), nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    def __init__(self, top):
        super().__init__()
        self.top, self.router = top, nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Expert() for _ in range(EXPERTS))
        # As in DeepSeek, it has a say in which experts are chosen, and none in their shares.
        self.register_buffer("favour", torch.zeros(EXPERTS))

    def route(self, x):
        scores = self.router(x)
        chosen = (scores + self.favour).topk(self.top).indices
        return scores.gather(-1, chosen).softmax(-1), chosen


class Dense(Mixture):
    """Every expert on every token."""

    def forward(self, x):
        shares, chosen = self.route(x)
        gates = (F.one_hot(chosen, EXPERTS) * shares[..., None]).sum(-2)
        return sum(gates[..., i, None] * expert(x) for i, expert in enumerate(self.experts))


class ByToken(Mixture):
    """Each expert on its own tokens, in their order."""

    def rows(self, wanted):
        return torch.where(wanted)

    def forward(self, x):
        flat = x.flatten(0, 1)
        (shares, chosen), result = self.route(flat), torch.zeros_like(flat)
        for index, expert in enumerate(self.experts):
            rows, slots = self.rows(chosen == index)
            result = result.index_add(0, rows, expert(flat[rows]) * shares[rows, slots, None])
        return result.view_as(x)


class BySlot(ByToken):
    """First the tokens whose first choice it is."""

    def rows(self, wanted):
        return torch.where(wanted.T)[::-1]


class Stack(nn.Module):
    def __init__(self, experts):
        super().__init__()
        fused = [torch.cat([expert.gate.weight, expert.up.weight]) for expert in experts]
        self.gate_up = nn.Parameter(torch.stack(fused))
        self.down = nn.Parameter(torch.stack([expert.down.weight for expert in experts]))

    def forward(self, x, shares, chosen):
        gate, up = torch.einsum("tkiw,tw->tki", self.gate_up[chosen], x).chunk(2, -1)
        return torch.einsum("tkwi,tki,tk->tw", self.down[chosen], F.silu(gate) * up, shares)


class Stacked(Mixture):
    """All the experts in two tensors."""

    def __init__(self, top):
        super().__init__(top)
        self.experts = Stack(self.experts)

    def forward(self, x):
        flat = x.flatten(0, 1)
        return self.experts(flat, *self.route(flat)).view_as(x)


class WrittenOut(nn.LayerNorm):
    """It rounds otherwise than the fused one."""

    def forward(self, x):
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        return (x - mean) / (variance + self.eps).sqrt() * self.weight + self.bias


class Model(nn.Module):
    def __init__(self, mixture, *, top=2, norm=nn.LayerNorm, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.tokens, self.norm = nn.Embedding(WORDS, WIDTH), norm(WIDTH)
        self.mixture, self.head = mixture(top), nn.Linear(WIDTH, WORDS)
        self.eval()

    def forward(self, ids):
        x = self.tokens(ids)
        return self.head(x + self.mixture(self.norm(x)))
