"""Two layers of wav2vec2-base: fairseq, in its own interpreter, against transformers.

The `layer_norm_first` variant has the same weights with each norm moved before its sublayer.
"""

from functools import cache, partial

import torch
from torch import nn

from benchmarks.faults.common import BF16, assign, change, pretrained, train
from benchmarks.faults.planting import Edit, Family, bug
from fixtures import wav2vec2
from fixtures.audio import HOP_SAMPLES, pad_batch, read_clip

ENCODER = "wav2vec2.encoder"
CONVOLUTIONS = "wav2vec2.feature_extractor.conv_layers"
POSITIONS = f"{ENCODER}.pos_conv_embed"


@cache
def original(norm_first):
    model = pretrained(
        "Wav2Vec2ForCTC", wav2vec2.HUB_NAME, num_hidden_layers=2, do_stable_layer_norm=norm_first
    )
    # The hub's file lacks this vector, which only training reads.
    model.wav2vec2.masked_spec_embed.data.fill_(0.5)
    return model


@cache
def reference(norm_first):
    from pytest_parity import load

    name = "wav2vec2-2-layers" + ("-norm-first" if norm_first else "")
    folder = wav2vec2.FOLDER.with_name(name)
    if not folder.exists():
        with wav2vec2.staged(folder) as draft:
            wav2vec2.write_fairseq(original(norm_first), draft)
            (draft / wav2vec2.PRETRAINED.name).unlink()
    return load(f"fairseq:{folder / wav2vec2.FINETUNED.name}", python=wav2vec2.FAIRSEQ_PYTHON)


def models(norm_first):
    return {
        "reference": partial(reference, norm_first),
        "weights": lambda: (original(norm_first).config, original(norm_first).state_dict()),
    }


def speech(*frames, start=4000):
    """Pieces of the clips that give these numbers of frames."""
    clips = [
        read_clip(name)[start : start + count * HOP_SAMPLES + 100]
        for name, count in zip(("long", "medium", "short"), frames, strict=False)
    ]
    batch = pad_batch(clips)
    return {"inputs": (batch.values, batch.attention_mask), "mask": batch.frame_mask}


def ref_call(model, audio, real):
    return model(source=audio, padding_mask=real == 0)["encoder_out"].transpose(0, 1)


def cand_call(model, audio, real):
    return model(audio.to(model.dtype), real).logits


# With an odd number of frames, fairseq adds one inside its encoder.
case = Family(
    "wav2vec2", ref_call=ref_call, cand_call=cand_call, **models(False), **speech(15, 9)
).case


def layer(index, path):
    return f"{ENCODER}.layers.{index}.{path}"


def replaced(cause, path, make):
    """A fault that puts another module at `path`."""
    return bug(cause, path, lambda model: model.set_submodule(path, make().eval()))


def tanh_gelu(path):
    return replaced("activation", path, lambda: nn.GELU("tanh"))


def epsilon(path, value=1e-6):
    return bug("norm-epsilon", ".", assign("eps", value), at=path)


def fold_weight_norm(model):
    convolution = model.get_submodule(f"{POSITIONS}.conv")
    nn.utils.parametrize.remove_parametrizations(convolution, "weight")


def drop_magnitudes(convolution):
    """A converter that takes `weight_v` for the weight."""
    direction = convolution.parametrizations.weight.original1.data
    nn.utils.parametrize.remove_parametrizations(convolution, "weight")
    convolution.weight.data = direction


class CropFirst(nn.Module):
    def forward(self, x):
        return x[:, :, 1:]


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def normalise_channels(block):
    norm = ChannelNorm(512).eval()
    norm.load_state_dict(block.layer_norm.state_dict())
    block.layer_norm = norm


def frames_by_hop(model):
    """One frame too many in each padded row."""
    exact = model._get_feat_extract_output_lengths
    model._get_feat_extract_output_lengths = lambda lengths, **options: torch.minimum(
        -(-lengths // HOP_SAMPLES), exact(lengths, **options).max()
    )


SDPA = Edit('"eager"', '"sdpa"')
NORM_FIRST = models(True)
ACTIVATION = "feed_forward.intermediate_act_fn"
TRANSPOSED = ("weight-transposed", ".", change("weight", torch.t))

CASES = [
    case("correct"),
    case("correct-sdpa", SDPA, quick=True),
    case("correct-even-frames", speech(12, 12, start=9000)),
    case("correct-square-batch", speech(3, 2, 3)),
    case("correct-folded-weight-norm", fold_weight_norm),
    case("correct-norm-first", NORM_FIRST),
    case("correct-bf16", BF16),
    case("epsilon-late", epsilon(layer(1, "layer_norm")), quick=True),
    case("epsilon-group-norm", epsilon(f"{CONVOLUTIONS}.0.layer_norm", 1e-3)),
    case("epsilon-projection", epsilon("wav2vec2.feature_projection.layer_norm", 1e-12)),
    case("tanh-gelu-every-layer", [tanh_gelu(layer(i, ACTIVATION)) for i in range(2)]),
    case("tanh-gelu-in-convolution", tanh_gelu(f"{CONVOLUTIONS}.3.activation")),
    case("transposed-query", bug(*TRANSPOSED, at=layer(0, "attention.q_proj"))),
    case(
        "kernel-flipped",
        bug(
            "weight-permuted",
            ".",
            change("weight", lambda weight: weight.flip(-1)),
            at=f"{CONVOLUTIONS}.4.conv",
        ),
    ),
    case("weight-norm-lost", bug("weight-differs", ".", drop_magnitudes, at=f"{POSITIONS}.conv")),
    case("wrong-end-cropped", replaced("shift", f"{POSITIONS}.padding", CropFirst)),
    case(
        "layer-norm-for-group-norm",
        bug("layout unknown", "layer_norm", normalise_channels, at=f"{CONVOLUTIONS}.0"),
    ),
    case(
        "scaled-by-model-width",
        bug("scale", ". out_proj", assign("scaling", 768**-0.5), at=layer(1, "attention")),
    ),
    case(
        "frames-counted-by-hop",
        bug(
            "padding mask",
            ". encoder encoder.pos_conv_embed encoder.pos_conv_embed.conv",
            frames_by_hop,
            at="wav2vec2",
        ),
    ),
    case(
        "dropout-left-on",
        bug("training-mode", ".", train, at="wav2vec2.feature_projection.dropout"),
    ),
    case("sdpa+epsilon", SDPA, epsilon(layer(0, "final_layer_norm"))),
    case("norm-first+epsilon", NORM_FIRST, epsilon(layer(0, "layer_norm"))),
    case(
        "norm-first+no-final-norm",
        NORM_FIRST,
        replaced("missing-op", f"{ENCODER}.layer_norm", nn.Identity),
    ),
    case(
        "norm-first+gross-then-faint",
        NORM_FIRST,
        bug(*TRANSPOSED, at=layer(0, "attention.out_proj")),
        tanh_gelu(layer(1, ACTIVATION)),
    ),
    case("bf16+tanh-gelu", tanh_gelu(layer(0, ACTIVATION)), BF16),
]
