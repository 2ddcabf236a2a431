"""A small random speech encoder: transformers' Granite Speech against the conformer package.

Both attend within windows of frames. The reference pads the frames to whole windows, folds those
into the batch and makes one fused call. The port's attention is written out, and is called on a
window at a time, of which the last is short. Its table of distances is longer, its depthwise
convolutions have a bias, and its steps lie in nested wrappers.
"""

import torch
from torch import nn

from benchmarks.independent.calls import as_torch, call_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, normal, randomise, renamed, swap

LAYERS, WIDTH, HEADS, EXPANSION, KERNEL = 4, 24, 3, 2, 5
CLIPS, FRAMES, BANDS, LETTERS = 2, 19, 10, 14
WINDOW, REACH = 7, 9  # REACH is the longest distance in the reference's table
NAMES = {
    r"^input_linear": "stem",
    r"^out\.": "to_letters.",
    r"^out_mid": "from_letters",
    r"^layers": "blocks",
    r"(ff\d)\.pre_norm": r"\1.fn.norm",
    r"(ff\d)\.up_proj": r"\1.fn.fn.net.0",
    r"(ff\d)\.down_proj": r"\1.fn.fn.net.3",
    r"attn\.(to_|rel_)": r"attn.fn.attention.\1",
    r"attn\.pre_norm": "attn.norm",
    r"conv\.norm": "conv.net.0",
    r"conv\.up_conv": "conv.net.2",
    r"conv\.depth_conv": "conv.net.4",
    r"conv\.batch_norm": "conv.net.5",
    r"conv\.down_conv": "conv.net.7",
}


class WindowByWindow(nn.Module):
    def __init__(self, attention, window):
        super().__init__()
        self.attention, self.window = attention, window

    def forward(self, frames, mask=None):
        return torch.cat([self.attention(part) for part in frames.split(self.window, 1)], 1)


class WindowsInTheBatch(WindowByWindow):
    def forward(self, frames, mask=None):
        clips, length, width = frames.shape
        padded = nn.functional.pad(frames, (0, 0, 0, -length % self.window))
        real = (torch.arange(padded.shape[1]) < length).repeat(clips).view(-1, self.window)
        attended = self.attention(padded.reshape(-1, self.window, width), mask=real)
        return attended.reshape(padded.shape)[:, :length]


class Encoder(nn.Module):
    """Halfway up, it guesses the letters and adds that guess to the frames."""

    def __init__(self, windows, window):
        super().__init__()
        self.stem = nn.Linear(BANDS, WIDTH)
        self.blocks = nn.ModuleList(
            library("conformer").ConformerBlock(
                dim=WIDTH,
                dim_head=WIDTH // HEADS,
                heads=HEADS,
                ff_mult=EXPANSION,
                conv_kernel_size=KERNEL,
            )
            for _ in range(LAYERS)
        )
        for block in self.blocks:
            block.attn.fn = windows(block.attn.fn, window)
        self.to_letters = nn.Linear(WIDTH, LETTERS)
        self.from_letters = nn.Linear(LETTERS, WIDTH)

    def guess(self, hidden):
        return self.to_letters(hidden).softmax(-1)

    def forward(self, features):
        hidden = self.stem(features)
        for done, block in enumerate(self.blocks, 1):
            hidden = block(hidden)
            if done == LAYERS // 2:
                hidden = hidden + self.from_letters(self.guess(hidden))
        return hidden


def ref_call(model, features):
    return model(as_torch(features, model)).last_hidden_state


def make_reference():
    from transformers import GraniteSpeechEncoderConfig
    from transformers.models.granite_speech.modeling_granite_speech import GraniteSpeechCTCEncoder

    config = GraniteSpeechEncoderConfig(
        input_dim=BANDS,
        num_layers=LAYERS,
        hidden_dim=WIDTH,
        feedforward_mult=EXPANSION,
        num_heads=HEADS,
        output_dim=LETTERS,
        context_size=WINDOW,
        max_pos_emb=REACH,
        conv_kernel_size=KERNEL,
    )
    model = randomise(GraniteSpeechCTCEncoder(config))
    for seed, layer in enumerate(model.layers):
        norm = layer.conv.batch_norm
        mean, log_variance = torch.tensor(0.3 * normal(2, norm.num_features, seed=seed))
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(log_variance.exp())
    return model


def converted(reference, candidate):
    state = renamed(reference.state_dict(), NAMES)
    for index, block in enumerate(candidate.blocks):
        table = f"blocks.{index}.attn.fn.attention.rel_pos_emb.weight"
        spare = block.attn.fn.attention.max_pos_emb - REACH
        state[table] = nn.functional.pad(state[table], (0, 0, spare, spare))
        state[f"blocks.{index}.conv.net.4.conv.bias"] = torch.zeros(2 * WIDTH)
    return state


def build(windows=WindowByWindow, window=WINDOW, skip=None):
    reference = make_reference()
    torch.manual_seed(0)
    candidate = Encoder(windows, window)
    loaded(candidate, converted(reference, candidate), skip)
    return Case(reference, candidate, (normal(CLIPS, FRAMES, BANDS),), ref_call, call_torch)


def clean_port():
    return build()


def clean_windows_in_the_batch():
    """One call, with the last window of each clip padded and masked."""
    return build(WindowsInTheBatch)


def depthwise_bias_left_random():
    """The reference has none, so nothing is loaded into it."""
    case = build(skip=r"net\.4\.conv\.bias")
    places = each(LAYERS, "blocks.{}.conv.net.4", "blocks.{}.conv.net.4.conv")
    return case.expect(places, ["weight-differs", "offset", "extra-op"])


def feed_forwards_exchanged():
    """In the third block, each of the two has the other's weights."""
    case = build()
    swap(case.candidate.blocks[2].ff1, case.candidate.blocks[2].ff2)
    ends = ("", ".fn", ".fn.norm", ".fn.fn", ".fn.fn.net", ".fn.fn.net.0", ".fn.fn.net.3")
    places = [f"blocks.2.{name}{end}" for name in ("ff1", "ff2") for end in ends]
    return case.expect(places, ["weight-permuted"])


def reach_taken_for_the_window():
    """The config's `max_pos_emb` is read for its `context_size`."""
    ends = ("", ".fn", ".fn.attention", ".fn.attention.to_out")
    places = each(LAYERS, *(f"blocks.{{}}.attn{end}" for end in ends))
    return build(window=REACH).expect(places, ["mask", "layout", "shape"])


def whole_steps():
    """The feed-forwards have a weight of 1 in their sums, for a half."""
    case = build()
    for block in case.candidate.blocks:
        block.ff1.scale = block.ff2.scale = 1.0
    ends = ("", ".ff1", ".ff2", ".attn", ".attn.norm", ".post_norm")  # the reference halves later
    return case.expect(each(LAYERS, *(f"blocks.{{}}{end}" for end in ends)), ["scale"])


def first_half_as_the_gate():
    class GateFirst(library("conformer.conformer").GLU):
        def forward(self, hidden):
            gate, values = hidden.chunk(2, self.dim)
            return gate.sigmoid() * values

    case = build()
    for block in case.candidate.blocks:
        rewrite(block.conv.net[3], GateFirst)
    places = each(LAYERS, "blocks.{}.conv.net.3", "blocks.{}.conv.net.4")
    return case.expect(places, ["wrong-op", "layout", "activation"])


def log_probabilities_fed_back():
    """The guess is taken as a CTC loss would want it."""

    class Logarithmic(Encoder):
        def guess(self, hidden):
            return self.to_letters(hidden).log_softmax(-1)

    case = build()
    rewrite(case.candidate, Logarithmic)
    return case.expect(["", "from_letters"], ["wrong-op", "activation"])


BUILDERS = [
    clean_port,
    clean_windows_in_the_batch,
    depthwise_bias_left_random,
    feed_forwards_exchanged,
    reach_taken_for_the_window,
    whole_steps,
    first_half_as_the_gate,
    log_probabilities_fed_back,
]
