"""A Llama-style decoder with grouped KV heads, a fused gate and its own key-value cache."""

import torch
from torch import nn
from torch.nn import functional as F

DIM, FFN, HEADS, KV_HEADS, HEAD = 576, 1536, 9, 3, 64
GROUP = HEADS // KV_HEADS


def turn(x, angles):
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq = nn.Linear(DIM, HEADS * HEAD, bias=False)
        self.wk = nn.Linear(DIM, KV_HEADS * HEAD, bias=False)
        self.wv = nn.Linear(DIM, KV_HEADS * HEAD, bias=False)
        self.wo = nn.Linear(HEADS * HEAD, DIM, bias=False)
        rates = 1 / 100_000 ** (torch.arange(0, HEAD, 2) / HEAD)
        self.register_buffer("rates", rates, persistent=False)

    def forward(self, x, past):
        q, k, v = (
            w(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for w in (self.wq, self.wk, self.wv)
        )
        start = past["k"].shape[2] if past else 0
        now = start + torch.arange(x.shape[1])
        angles = now[:, None] * self.rates
        q, k = turn(q, angles), turn(k, angles)
        if past:
            k, v = torch.cat((past["k"], k), dim=2), torch.cat((past["v"], v), dim=2)
        past.update(k=k, v=v)
        k, v = (t.repeat_interleave(GROUP, dim=1) for t in (k, v))
        age = now[:, None] - torch.arange(k.shape[2])
        heard = F.scaled_dot_product_attention(q, k, v, attn_mask=age >= 0)
        return self.wo(heard.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.w13 = nn.Linear(DIM, 2 * FFN, bias=False)
        self.w2 = nn.Linear(FFN, DIM, bias=False)

    def forward(self, x):
        gate, up = self.w13(x).chunk(2, dim=-1)
        return self.w2(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.n1, self.att = nn.RMSNorm(DIM, eps=1e-5), Attention()
        self.n2, self.glu = nn.RMSNorm(DIM, eps=1e-5), Gated()

    def forward(self, x, past):
        x = x + self.att(self.n1(x), past)
        return x + self.glu(self.n2(x))


class Llama(nn.Module):
    def __init__(self, words, depth):
        super().__init__()
        self.table = nn.Embedding(words, DIM)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.n_out = nn.RMSNorm(DIM, eps=1e-5)
        self.output = nn.Linear(DIM, words, bias=False)
        self.output.weight = self.table.weight

    def forward(self, ids, cache=None):
        """`cache` has a dict for each block, which is filled in as the tokens pass."""
        x = self.table(ids)
        for i, block in enumerate(self.blocks):
            x = block(x, cache[i] if cache else {})
        return self.output(self.n_out(x))


def convert(weights):
    source = {k.removeprefix("model.").removesuffix(".weight"): v for k, v in weights.items()}
    depth = sum(name.endswith("q_proj") for name in source)
    table = source["embed_tokens"]
    state = {"table": table, "n_out": source["norm"], "output": table}
    for i in range(depth):
        ours, theirs = f"blocks.{i}", f"layers.{i}"
        state[f"{ours}.n1"] = source[f"{theirs}.input_layernorm"]
        state[f"{ours}.n2"] = source[f"{theirs}.post_attention_layernorm"]
        for letter in "qkvo":
            state[f"{ours}.att.w{letter}"] = source[f"{theirs}.self_attn.{letter}_proj"]
        halves = [source[f"{theirs}.mlp.{half}_proj"] for half in ("gate", "up")]
        state[f"{ours}.glu.w13"] = torch.cat(halves)
        state[f"{ours}.glu.w2"] = source[f"{theirs}.mlp.down_proj"]
    model = Llama(len(table), depth)
    model.load_state_dict({f"{name}.weight": value for name, value in state.items()})
    return model.eval()
