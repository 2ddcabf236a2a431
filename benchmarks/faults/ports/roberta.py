"""RoBERTa with its masked-word head: time-major inside, with one fused QKV projection."""

import torch
from torch import nn
from torch.nn import functional as F

DIM, HEADS, PAD = 768, 12, 1


class Inlet(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.tok = nn.Embedding(words, DIM)
        self.pos = nn.Embedding(514, DIM)
        self.segment = nn.Parameter(torch.zeros(DIM))
        self.ln = nn.LayerNorm(DIM)

    def forward(self, ids):
        x = self.tok(ids) + self.segment
        is_word = ids != PAD
        x = x + self.pos(is_word.cumsum(1) * is_word + PAD)
        return self.ln(x)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(DIM, 3 * DIM)
        self.out = nn.Linear(DIM, DIM)

    def forward(self, x, padding):
        time, batch, _ = x.shape
        q, k, v = self.qkv(x).view(time, batch, 3, HEADS, -1).permute(2, 1, 3, 0, 4)
        keep = ~padding[:, None, None, :]
        context = F.scaled_dot_product_attention(q, k, v, attn_mask=keep)
        return self.out(context.permute(2, 0, 1, 3).reshape(time, batch, DIM))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.sa = SelfAttention()
        self.ln_a = nn.LayerNorm(DIM)
        self.ff = nn.Sequential(nn.Linear(DIM, 4 * DIM), nn.GELU(), nn.Linear(4 * DIM, DIM))
        self.ln_b = nn.LayerNorm(DIM)

    def forward(self, x, padding):
        x = self.ln_a(x + self.sa(x, padding))
        return self.ln_b(x + self.ff(x))


class MaskedWords(nn.Module):
    def __init__(self, words, depth):
        super().__init__()
        self.inlet = Inlet(words)
        self.trunk = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Sequential(
            nn.Linear(DIM, DIM), nn.GELU(), nn.LayerNorm(DIM), nn.Linear(DIM, words)
        )

    def forward(self, ids, padding):
        x = self.inlet(ids).transpose(0, 1)
        for block in self.trunk:
            x = block(x, padding)
        return self.head(x.transpose(0, 1))


def convert(weights):
    source = {name.removeprefix("roberta."): value for name, value in weights.items()}
    depth = sum(name.endswith("query.weight") for name in source)
    state = {
        "inlet.tok.weight": source["embeddings.word_embeddings.weight"],
        "inlet.pos.weight": source["embeddings.position_embeddings.weight"],
        "inlet.segment": source["embeddings.token_type_embeddings.weight"][0],
    }
    names = {
        "inlet.ln": ["embeddings.LayerNorm"],
        "head.0": ["lm_head.dense"],
        "head.2": ["lm_head.layer_norm"],
        "head.3": ["lm_head.decoder"],
    }
    for i in range(depth):
        ours, theirs = f"trunk.{i}", f"encoder.layer.{i}"
        order = ("query", "key", "value")
        names[f"{ours}.sa.qkv"] = [f"{theirs}.attention.self.{part}" for part in order]
        names[f"{ours}.sa.out"] = [f"{theirs}.attention.output.dense"]
        names[f"{ours}.ln_a"] = [f"{theirs}.attention.output.LayerNorm"]
        names[f"{ours}.ff.0"] = [f"{theirs}.intermediate.dense"]
        names[f"{ours}.ff.2"] = [f"{theirs}.output.dense"]
        names[f"{ours}.ln_b"] = [f"{theirs}.output.LayerNorm"]
    for ours, parts in names.items():
        for kind in ("weight", "bias"):
            state[f"{ours}.{kind}"] = torch.cat([source[f"{part}.{kind}"] for part in parts])
    model = MaskedWords(len(state["inlet.tok.weight"]), depth)
    model.load_state_dict(state)
    return model.eval()
