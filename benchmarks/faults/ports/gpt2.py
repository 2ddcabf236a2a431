"""GPT-2 with split Q, K and V, a written-out norm and a functional head. It pads on the left."""

import math

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS = 768, 12
HEAD = WIDTH // HEADS


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.shift = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        wide = x.float()
        centred = wide - wide.mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True)
        unit = centred / torch.sqrt(variance + 1e-5)
        return unit.to(x.dtype) * self.gain + self.shift


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_q, self.to_k, self.to_v, self.merge = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, real):
        q, k, v = (f(x).unflatten(-1, (HEADS, HEAD)) for f in (self.to_q, self.to_k, self.to_v))
        steps = torch.arange(x.shape[1])
        behind = steps[:, None] - steps
        visible = (behind >= 0) & real[:, None, None, :]
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(HEAD)
        scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
        mixed = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
        return self.merge(mixed.flatten(2))


class Expander(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        h = self.up(x)
        h = F.gelu(h, approximate="tanh")
        return self.drop(self.down(h))


class Storey(nn.Module):
    def __init__(self):
        super().__init__()
        self.pre_mix, self.mix, self.pre_ffn, self.ffn = Norm(), Mixer(), Norm(), Expander()

    def forward(self, x, real):
        x = x + self.mix(self.pre_mix(x), real)
        return x + self.ffn(self.pre_ffn(x))


class Decoder(nn.Module):
    def __init__(self, words, depth):
        super().__init__()
        self.words = nn.Embedding(words, WIDTH)
        self.places = nn.Embedding(1024, WIDTH)
        self.tower = nn.ModuleList(Storey() for _ in range(depth))
        self.last_norm = Norm()

    def forward(self, ids, real):
        x = self.words(ids)
        positions = (real.cumsum(-1) - 1).clamp(min=0)
        x = x + self.places(positions)
        for storey in self.tower:
            x = storey(x, real)
        x = self.last_norm(x)
        return F.linear(x, self.words.weight)


def convert(weights):
    source = {name.removeprefix("transformer."): value for name, value in weights.items()}
    depth = sum(name.endswith("ln_1.weight") for name in source)
    model = Decoder(len(source["wte.weight"]), depth)

    def norm(module, name):
        module.load_state_dict({"gain": source[f"{name}.weight"], "shift": source[f"{name}.bias"]})

    def linear(module, name, columns=slice(None)):
        weight, bias = source[f"{name}.weight"][:, columns], source[f"{name}.bias"][columns]
        module.load_state_dict({"weight": weight.T, "bias": bias})

    model.words.load_state_dict({"weight": source["wte.weight"]})
    model.places.load_state_dict({"weight": source["wpe.weight"]})
    for i, storey in enumerate(model.tower):
        norm(storey.pre_mix, f"h.{i}.ln_1")
        norm(storey.pre_ffn, f"h.{i}.ln_2")
        for j, part in enumerate((storey.mix.to_q, storey.mix.to_k, storey.mix.to_v)):
            linear(part, f"h.{i}.attn.c_attn", slice(j * WIDTH, (j + 1) * WIDTH))
        linear(storey.mix.merge, f"h.{i}.attn.c_proj")
        linear(storey.ffn.up, f"h.{i}.mlp.c_fc")
        linear(storey.ffn.down, f"h.{i}.mlp.c_proj")
    norm(model.last_norm, "ln_f")
    return model.eval()
