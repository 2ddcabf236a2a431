"""Whisper from small parts: unfolded convolutions, torch's own attention, and fused KV."""

import torch
import torch.nn.functional as F
from torch import nn

MELS, STATE, HEADS = 80, 384, 6


class Window(nn.Module):
    """A convolution over time as one matrix product, with channels last."""

    def __init__(self, channels, hop):
        super().__init__()
        self.hop = hop
        self.mix = nn.Linear(3 * channels, STATE)

    def forward(self, x):
        frames = F.pad(x, (0, 0, 1, 1)).unfold(1, 3, self.hop)
        return self.mix(frames.transpose(2, 3).flatten(2))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.g = nn.Parameter(torch.ones(STATE))
        self.b = nn.Parameter(torch.zeros(STATE))

    def forward(self, x):
        wide = x.float()
        var, mean = torch.var_mean(wide, -1, correction=0, keepdim=True)
        return ((wide - mean) / (var + 1e-5).sqrt()).type(x.dtype) * self.g + self.b


class Skip(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.ln, self.fn = Norm(), fn

    def forward(self, x, **context):
        return x + self.fn(self.ln(x), **context)


class Clock(nn.Module):
    def __init__(self, frames):
        super().__init__()
        self.register_buffer("waves", torch.zeros(frames, STATE), persistent=False)

    def forward(self, x):
        return (x + self.waves).to(x.dtype)


class Listen(nn.Module):
    def __init__(self):
        super().__init__()
        self.mha = nn.MultiheadAttention(STATE, HEADS, batch_first=True)

    def forward(self, x):
        return self.mha(x, x, x, need_weights=False)[0]


class Heads(nn.Module):
    def forward(self, x):
        return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


class Look(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_q, self.to_kv = nn.Linear(STATE, STATE), nn.Linear(STATE, 2 * STATE)
        self.heads, self.share = Heads(), nn.Softmax(-1)
        self.to_out = nn.Linear(STATE, STATE)

    def forward(self, x, audio=None, hidden=None):
        q = self.to_q(x)
        k, v = self.to_kv(x if audio is None else audio).chunk(2, -1)
        half = (STATE // HEADS) ** -0.25
        scores = self.heads(q * half) @ self.heads(k * half).mT
        if hidden is not None:
            scores = scores.masked_fill(hidden, torch.finfo(scores.dtype).min)
        mixed = self.share(scores) @ self.heads(v)
        return self.to_out(mixed.transpose(1, 2).flatten(2))


def mlp():
    up, down = nn.Linear(STATE, 4 * STATE), nn.Linear(4 * STATE, STATE)
    return Skip(nn.Sequential(up, nn.GELU(), nn.Dropout(0.1), down))


class TextBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.back, self.across, self.ff = Skip(Look()), Skip(Look()), mlp()

    def forward(self, x, audio, real):
        steps = torch.arange(x.shape[1])
        hidden = (steps > steps[:, None]) | ~real[:, None, None, :]
        return self.ff(self.across(self.back(x, hidden=hidden), audio=audio))


class Prompt(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = nn.Embedding(words, STATE)
        self.places = nn.Parameter(torch.zeros(448, STATE))

    def forward(self, ids, real):
        return self.words(ids) + self.places[(real.cumsum(1) - 1).clamp(min=0)]


class Transcriber(nn.Module):
    def __init__(self, frames, words, depth):
        super().__init__()
        stem = Window(MELS, hop=1), nn.GELU(), Window(STATE, hop=2), nn.GELU(), Clock(frames)
        self.stem = nn.Sequential(*stem)
        self.ear = nn.Sequential(*(nn.Sequential(Skip(Listen()), mlp()) for _ in range(depth)))
        self.ln_audio = Norm()
        self.prompt = Prompt(words)
        self.text = nn.ModuleList(TextBlock() for _ in range(depth))
        self.ln_text = Norm()

    def forward(self, mel, ids, real):
        audio = self.ln_audio(self.ear(self.stem(mel.mT.to(self.ln_audio.g.dtype))))
        x = self.prompt(ids, real)
        for block in self.text:
            x = block(x, audio, real)
        return (self.ln_text(x) @ self.prompt.words.weight.T).float()


def convert(weights):
    weights = {name.removeprefix("model."): value for name, value in weights.items()}
    waves, words = weights["encoder.embed_positions.weight"], weights["decoder.embed_tokens.weight"]
    depth = sum(name.endswith("encoder_attn.q_proj.weight") for name in weights)
    model = Transcriber(len(waves), len(words), depth)

    def fill(weight, bias, *names):
        weight.data.copy_(torch.cat([weights[f"{name}.weight"] for name in names]))
        # The keys have no bias.
        bias.data.copy_(torch.cat([weights.get(f"{n}.bias", torch.zeros(STATE)) for n in names]))

    def linear(module, *names):
        fill(module.weight, module.bias, *names)

    def norm(module, name):
        fill(module.g, module.b, name)

    def feed_forward(skip, layer):
        norm(skip.ln, f"{layer}.final_layer_norm")
        linear(skip.fn[0], f"{layer}.fc1")
        linear(skip.fn[3], f"{layer}.fc2")

    for window, name in ((model.stem[0], "encoder.conv1"), (model.stem[2], "encoder.conv2")):
        window.mix.weight.data.copy_(weights[f"{name}.weight"].mT.flatten(1))
        window.mix.bias.data.copy_(weights[f"{name}.bias"])
    model.stem[4].waves.copy_(waves)
    for i, (listen, ff) in enumerate(model.ear):
        name, mha = f"encoder.layers.{i}.self_attn", listen.fn.mha
        norm(listen.ln, f"{name}_layer_norm")
        fill(mha.in_proj_weight, mha.in_proj_bias, *(f"{name}.{part}_proj" for part in "qkv"))
        linear(mha.out_proj, f"{name}.out_proj")
        feed_forward(ff, f"encoder.layers.{i}")
    model.prompt.words.weight.data.copy_(words)
    model.prompt.places.data.copy_(weights["decoder.embed_positions.weight"])
    for i, block in enumerate(model.text):
        for skip, kind in ((block.back, "self_attn"), (block.across, "encoder_attn")):
            name = f"decoder.layers.{i}.{kind}"
            norm(skip.ln, f"{name}_layer_norm")
            linear(skip.fn.to_q, f"{name}.q_proj")
            linear(skip.fn.to_kv, f"{name}.k_proj", f"{name}.v_proj")
            linear(skip.fn.to_out, f"{name}.out_proj")
        feed_forward(block.ff, f"decoder.layers.{i}")
    norm(model.ln_audio, "encoder.layer_norm")
    norm(model.ln_text, "decoder.layer_norm")
    return model.eval()
