"""A small decoder that keeps its state between calls, its twin in fused code, and ways to run them.

The state is a dict by module, whose keys print alike. To plant a mistake, name it in a module's
`mistake`.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from pytest_parity import Parity

WIDTH, HEADS, WORDS, LENGTH = 32, 4, 90, 14


class Attention(nn.Module):
    mistake = None

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, state):
        heads = (layer(x).unflatten(-1, (HEADS, -1)) for layer in (self.q, self.k, self.v))
        q, k, v = (part.transpose(1, 2) for part in heads)
        return self.out(attend(q, k, v, state, self))


def attend(q, k, v, state, key):
    if key in state:
        k, v = (torch.cat(parts, 2) for parts in zip(state[key], (k, v)))
    state[key] = k, v
    times = torch.arange(k.shape[2])
    is_seen = times[-q.shape[2] :, None] >= times
    return F.scaled_dot_product_attention(q, k, v, is_seen).transpose(1, 2).flatten(2)


class Convolution(nn.Module):
    mistake = None

    def __init__(self):
        super().__init__()
        self.up, self.conv = nn.Linear(WIDTH, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, groups=WIDTH)
        self.act, self.out = nn.SiLU(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, state):
        past = state.get(self, x.new_zeros(len(x), WIDTH, 2))
        frames = torch.cat([past, self.up(x).mT], -1)
        state[self] = frames[..., -3:-1] if self.mistake == "stale" else frames[..., -2:]
        return self.out(self.act(self.conv(frames)).mT)


class Recurrence(nn.Module):
    mistake = None

    def __init__(self):
        super().__init__()
        self.gate, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, state):
        keep, new = self.gate(x).sigmoid(), self.value(x)
        start = x.new_full((len(x), WIDTH), 0.3 if self.mistake == "start" else 0)
        steps = [state.get(self, start)]
        for time in range(x.shape[1]):
            steps.append(keep[:, time] * steps[-1] + (1 - keep[:, time]) * new[:, time])
        state[self] = steps[-1]
        return self.out(torch.stack(steps[1:], 1))


class Block(nn.Module):
    mistake = None

    def __init__(self, mixer):
        super().__init__()
        self.first, self.mix, self.second = nn.LayerNorm(WIDTH), mixer(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x, state):
        normed = self.first(x)
        mixed = (normed if self.mistake == "residual" else x) + self.mix(normed, state)
        return mixed + self.mlp(self.second(mixed))


class Decoder(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(mixer) for _ in range(2))
        self.head = nn.Linear(WIDTH, 40)
        for name, weight in self.named_parameters():
            is_a_gain = weight.dim() == 1 and name.endswith("weight")
            weight.data = torch.randn_like(weight) / weight.shape[-1] ** 0.5 + is_a_gain
        self.eval()

    def forward(self, ids, state):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, state)
        return self.head(x)


class Dense(nn.Module):
    """Several layers side by side, with the bias as a step of its own."""

    def __init__(self, *layers):
        super().__init__()
        self.kernel = nn.Parameter(torch.cat([layer.weight.data for layer in layers]).T.clone())
        self.shift = nn.Parameter(torch.cat([layer.bias.data for layer in layers]))

    def forward(self, x):
        return x @ self.kernel + self.shift


class FusedBlock(nn.Module):
    def __init__(self, block):
        super().__init__()
        *entries, out = (layer for layer in block.mix.children() if isinstance(layer, nn.Linear))
        self.kind = type(block.mix)
        self.norms = nn.ModuleList(copy.deepcopy([block.first, block.second]))
        self.enter, self.leave = Dense(*entries), Dense(out)
        self.widen, self.narrow = Dense(block.mlp[0]), Dense(block.mlp[2])
        if self.kind is Convolution:
            self.taps = nn.Parameter(block.mix.conv.weight.data[:, 0].T.clone())
            self.shift = nn.Parameter(block.mix.conv.bias.data.clone())

    def forward(self, x, state):
        mix = {Attention: self.attend, Convolution: self.convolve, Recurrence: self.recur}
        x = x + self.leave(mix[self.kind](self.enter(self.norms[0](x)), state))
        return x + self.narrow(F.gelu(self.widen(self.norms[1](x))))

    def attend(self, x, state):
        return attend(*x.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4), state, self)

    def convolve(self, x, state):
        frames = torch.cat([state.get(self, x.new_zeros(len(x), 2, WIDTH)), x], 1)
        state[self] = frames[:, -2:]
        terms = (frames[:, tap : tap + x.shape[1]] * self.taps[tap] for tap in range(3))
        return F.silu(sum(terms) + self.shift)

    def recur(self, x, state):
        gates, values = x.chunk(2, -1)
        steps = [state.get(self, x.new_zeros(len(x), WIDTH))]
        for take, new in zip((-gates).sigmoid().unbind(1), values.unbind(1)):
            steps.append(steps[-1] + take * (new - steps[-1]))
        state[self] = steps[-1]
        return torch.stack(steps[1:], 1)


class Fused(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.table = nn.Parameter(decoder.embed.weight.data.clone())
        self.layers = nn.ModuleList(map(FusedBlock, decoder.blocks))
        self.logits = Dense(decoder.head)
        self.eval()

    def forward(self, ids, state):
        x = self.table[ids]
        for layer in self.layers:
            x = layer(x, state)
        return self.logits(x)


def whole(model, ids, real):
    return model(ids, {})


def rows(model, ids, real):
    return torch.cat([model(row[None], {}) for row in ids])


def trimmed(model, ids, real):
    results = [model(row[is_real][None], {})[0] for row, is_real in zip(ids, real)]
    return nn.utils.rnn.pad_sequence(results, batch_first=True)


def tokens(model, ids, real):
    state = {}
    return torch.cat([model(token, state) for token in ids.split(1, 1)], 1)


def chunks(model, ids, real):
    state = {}
    return torch.cat([model(chunk, state) for chunk in ids.split(5, 1)], 1)


def prompt(model, ids, real):
    """The prompt and the tokens after it are run by two different lines."""
    state = {}
    results = [model(ids[:, :10], state)]
    results += [model(token, state) for token in ids[:, 10:].split(1, 1)]
    return torch.cat(results, 1)


def bisect(reference, port, ref_call, cand_call):
    ids = torch.randperm(WORDS, generator=torch.Generator().manual_seed(1))[: 3 * LENGTH]
    real = torch.arange(LENGTH) < torch.tensor([LENGTH, 9, 12])[:, None]
    inputs = ids.view(3, LENGTH) * real, real
    calls = {"ref_call": ref_call, "cand_call": cand_call}
    return Parity().bisect(reference, port, inputs=inputs, mask=real, **calls)
