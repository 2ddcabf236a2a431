"""T5 in the manner of a JAX codebase: einsum kernels, input first, with a head axis."""

import math

import torch
from torch import nn

MODEL, HEADS, KEY, HIDDEN = 512, 8, 64, 2048
BUCKETS = 32


class Contract(nn.Module):
    def __init__(self, equation, *shape):
        super().__init__()
        self.equation = equation
        self.kernel = nn.Parameter(torch.zeros(shape))

    def forward(self, x):
        return torch.einsum(self.equation, x, self.kernel)


class Rms(nn.Module):
    def __init__(self, floor=1e-6):
        super().__init__()
        self.floor = floor
        self.scale = nn.Parameter(torch.ones(MODEL))

    def forward(self, x):
        power = x.float().square().mean(-1, keepdim=True)
        return (x * torch.rsqrt(power + self.floor)).to(x.dtype) * self.scale


class Distances(nn.Module):
    """A bias for each head, by a bucket of the distance between query and key."""

    def __init__(self, both_ways):
        super().__init__()
        self.both_ways = both_ways
        self.table = nn.Parameter(torch.zeros(HEADS, BUCKETS))

    def forward(self, length):
        steps = torch.arange(length)
        back = steps[:, None] - steps
        count = BUCKETS // 2 if self.both_ways else BUCKETS
        side = (back < 0) * count if self.both_ways else 0
        gap = back.abs() if self.both_ways else back.clamp(min=0)
        near = count // 2
        far = near + (torch.log(gap.clamp(min=1) / near) / math.log(128 / near) * near).long()
        return self.table[:, side + torch.where(gap < near, gap, far.clamp(max=count - 1))][None]


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (
            Contract("btm,mhk->bthk", MODEL, HEADS, KEY) for _ in range(3)
        )
        self.post = Contract("bthk,hkm->btm", HEADS, KEY, MODEL)

    def forward(self, x, memory, allowed, bias=0):
        q, k, v = self.query(x), self.key(memory), self.value(memory)
        logits = torch.einsum("bqhk,bshk->bhqs", q, k) + bias
        shares = torch.where(allowed, logits.float(), -1e10).softmax(-1).to(v.dtype)
        return self.post(torch.einsum("bhqs,bshk->bqhk", shares, v))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen = Contract("btm,mf->btf", MODEL, HIDDEN)
        self.narrow = Contract("btf,fm->btm", HIDDEN, MODEL)

    def forward(self, x):
        return self.narrow(torch.relu(self.widen(x)))


class Layer(nn.Module):
    def __init__(self, crosses):
        super().__init__()
        self.own_norm, self.own = Rms(), Attend()
        if crosses:
            self.cross_norm, self.cross = Rms(), Attend()
        self.mlp_norm, self.mlp = Rms(), Mlp()

    def forward(self, x, allowed, bias, memory=None, memory_allowed=None):
        y = self.own_norm(x)
        x = x + self.own(y, y, allowed, bias)
        if memory is not None:
            x = x + self.cross(self.cross_norm(x), memory, memory_allowed)
        return x + self.mlp(self.mlp_norm(x))


class Seq2Seq(nn.Module):
    def __init__(self, words, depth):
        super().__init__()
        self.embed = nn.Embedding(words, MODEL)
        self.reader_bias, self.writer_bias = Distances(True), Distances(False)
        self.reader = nn.ModuleList(Layer(crosses=False) for _ in range(depth))
        self.writer = nn.ModuleList(Layer(crosses=True) for _ in range(depth))
        self.reader_norm, self.writer_norm = Rms(), Rms()
        self.unembed = Contract("btm,mv->btv", MODEL, words)

    def forward(self, source, real, target):
        allowed = real[:, None, None, :]
        x, bias = self.embed(source), self.reader_bias(source.shape[1])
        for layer in self.reader:
            x = layer(x, allowed, bias)
        memory = self.reader_norm(x)

        length = target.shape[1]
        causal = torch.ones(length, length, dtype=torch.bool).tril()
        x, bias = self.embed(target), self.writer_bias(length)
        for layer in self.writer:
            x = layer(x, causal, bias, memory, allowed)
        return self.unembed(self.writer_norm(x) / math.sqrt(MODEL))


def convert(weights):
    depth = sum(name.endswith("EncDecAttention.q.weight") for name in weights)
    model = Seq2Seq(len(weights["shared.weight"]), depth)

    def put(parameter, name):
        value = weights[f"{name}.weight"]
        parameter.data.copy_(value.t().reshape(parameter.shape))

    def attend(norm, module, name, kind):
        put(norm.scale, f"{name}.layer_norm")
        parts = (module.query, module.key, module.value, module.post)
        for part, letter in zip(parts, "qkvo", strict=True):
            put(part.kernel, f"{name}.{kind}.{letter}")

    model.embed.weight.data.copy_(weights["shared.weight"])
    put(model.unembed.kernel, "lm_head")
    for ours, theirs in (("reader", "encoder"), ("writer", "decoder")):
        table = f"{theirs}.block.0.layer.0.SelfAttention.relative_attention_bias"
        put(getattr(model, f"{ours}_bias").table, table)
        put(getattr(model, f"{ours}_norm").scale, f"{theirs}.final_layer_norm")
        for i, layer in enumerate(getattr(model, ours)):
            block = f"{theirs}.block.{i}.layer"
            attend(layer.own_norm, layer.own, f"{block}.0", "SelfAttention")
            if ours == "writer":
                attend(layer.cross_norm, layer.cross, f"{block}.1", "EncDecAttention")
            last = f"{block}.{2 if ours == 'writer' else 1}"
            put(layer.mlp_norm.scale, f"{last}.layer_norm")
            put(layer.mlp.widen.kernel, f"{last}.DenseReluDense.wi")
            put(layer.mlp.narrow.kernel, f"{last}.DenseReluDense.wo")
    return model.eval()
