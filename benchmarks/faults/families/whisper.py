"""Two encoder and two decoder layers of whisper-tiny, on a short clip with left-padded prompts."""

from functools import cache

import numpy as np
import torch
import transformers

from benchmarks.faults.common import BF16, FP16, assign, change, language_model, tokens, train
from benchmarks.faults.planting import Edit, Family, bug

FRAMES, STATE = 20, 384
RATE, HOP = 16_000, 160


@cache
def reference():
    model = language_model(
        "WhisperForConditionalGeneration",
        "openai/whisper-tiny",
        encoder_layers=2,
        decoder_layers=2,
        use_cache=False,
    )
    # The encoder takes only clips as long as its table of positions.
    table = model.model.encoder.embed_positions
    table.weight.data = table.weight.data[:FRAMES].clone()
    table.num_embeddings = model.config.max_source_positions = FRAMES
    return model


def batch(lengths, seed=0, pad=0):
    """Log-mel features of noisy chirps, and a prompt for each."""
    rng = np.random.default_rng(seed)
    time = np.arange(2 * FRAMES * HOP) / RATE
    pitch = rng.uniform(100, 900, (len(lengths), 1))
    clips = 0.3 * np.sin(2 * np.pi * pitch * time * (1 + 4 * time))
    clips += rng.normal(0, 0.01, clips.shape)
    extract = transformers.WhisperFeatureExtractor()
    mel = extract(list(clips), sampling_rate=RATE, max_length=len(time), return_tensors="np")
    prompts = tokens(lengths, pad=pad, left=True, seed=seed)
    return prompts | {"inputs": (mel.input_features, *prompts["inputs"])}


def transcribe(model, mel, ids, real):
    places = (real.cumsum(1) - 1).clamp(min=0)
    return model(
        mel, decoder_input_ids=ids, decoder_attention_mask=real, decoder_position_ids=places
    ).logits


case = Family(
    "whisper",
    reference=reference,
    weights=lambda: reference().state_dict(),
    ref_call=transcribe,
    cand_call=lambda model, mel, ids, real: model(mel, ids, real.bool()),
    **batch([9, 6]),
).case


def fold_gains(model):
    """Move the gain and bias of each norm before an MLP into the MLP's first layer."""
    for skip in [layer[1] for layer in model.ear] + [block.ff for block in model.text]:
        up = skip.fn[0]
        up.bias.data += up.weight.data @ skip.ln.b.data
        up.weight.data *= skip.ln.g.data
        skip.ln.g.data.fill_(1)
        skip.ln.b.data.zero_()


def move_value_bias(model):
    """Attention's shares sum to one, so the values' bias can be added after it."""
    for block in model.text:
        for look in (block.back.fn, block.across.fn):
            look.to_out.bias.data += look.to_out.weight.data @ look.to_kv.bias.data[STATE:]
            look.to_kv.bias.data.zero_()


def by_head(fused):
    """Rows as a port that keeps each head's Q, K and V together stores them."""
    return fused.unflatten(0, (3, 6, -1)).transpose(0, 1).flatten(0, 2)


def zero_value_bias(bias):
    bias[2 * STATE :] = 0
    return bias


def through_int8(weight):
    step = weight.abs().amax(1, keepdim=True) / 127
    return (weight / step).round() * step


def both(function, weight="weight", bias="bias"):
    return change(weight, function), change(bias, function)


TIME_MAJOR = [
    Edit(", batch_first=True", ""),
    Edit(
        "return self.mha(x, x, x, need_weights=False)[0]",
        "x = x.transpose(0, 1)\n        return self.mha(x, x, x)[0].transpose(0, 1)",
    ),
]
ONE_PASS_VARIANCE = Edit(
    "var, mean = torch.var_mean(wide, -1, correction=0, keepdim=True)",
    "mean = wide.mean(-1, keepdim=True)\n"
    "        var = wide.square().mean(-1, keepdim=True) - mean**2",
)
GARBAGE = [
    batch([9, 6], pad=None),
    Edit("x = self.prompt(ids, real)", "x = self.prompt(ids, real) - 3 * ~real[..., None]"),
]

TANH = ("activation", ".", assign("approximate", "tanh"))
EPSILON = ("norm-epsilon", ".", Edit("var + 1e-5", "var + 1e-6"))
KEYS_UNSCALED = ("scale", ". heads share to_out", Edit("k * half", "k"))
VALUES_FIRST = ("weight-permuted", ".", *both(lambda fused: fused.roll(STATE, 0)))

CASES = [
    case("correct"),
    case("correct-as-many-tokens-as-frames", batch([FRAMES, FRAMES], seed=1)),
    case("correct-time-major-one-pass-variance", TIME_MAJOR, ONE_PASS_VARIANCE),
    case("correct-folded-gains", fold_gains),
    case("correct-value-bias-moved", move_value_bias),
    case("correct-garbage-padding", GARBAGE),
    case("correct-fp16", FP16),
    case("correct-bf16", BF16),
    case("epsilon-literal", bug(*EPSILON, at="text.0.across.ln")),
    case(
        "unbiased-variance",
        bug("scale", ".", Edit("correction=0", "correction=1"), at="ear.1.0.ln"),
    ),
    case("tanh-gelu-in-stem", bug(*TANH, at="stem.3")),
    case("dropout-left-on", bug("training-mode", ".", train, at="text.1.ff.fn.2")),
    case(
        "transposed-out-proj",
        bug(
            "weight-transposed",
            ". /ear.0.0.fn.mha",
            change("weight", torch.t),
            at="ear.0.0.fn.mha.out_proj",
        ),
    ),
    case("values-before-keys", bug(*VALUES_FIRST, at="text.1.across.fn.to_kv")),
    case(
        "qkv-stored-by-head",
        bug(
            "weight-permuted",
            ".",
            *both(by_head, "in_proj_weight", "in_proj_bias"),
            at="ear.1.0.fn.mha",
        ),
    ),
    case(
        "taps-last-in-kernel",
        bug(
            "weight-permuted weight-transposed layout",
            ".",
            Edit('.weight"].mT.flatten(1)', '.weight"].flatten(1)'),
            at="stem.0.mix",
        ),
    ),
    case(
        "cross-norm-has-self-norm-weights",
        bug(
            "weight-differs",
            ".",
            Edit(
                'norm(skip.ln, f"{name}_layer_norm")',
                'norm(skip.ln, f"decoder.layers.{i}.self_attn_layer_norm")',
            ),
            at="text.1.across.ln",
        ),
    ),
    case(
        "int8-weight",
        bug("precision weight-differs", ".", change("weight", through_int8), at="ear.0.1.fn.3"),
    ),
    case("waves-not-loaded", bug("buffer-differs", ".", change("waves", torch.zero_), at="stem.4")),
    case("keys-unscaled", bug(*KEYS_UNSCALED, at="text.0.across.fn")),
    case(
        "value-bias-dropped",
        bug(
            "offset weight-differs",
            ".",
            change("in_proj_bias", zero_value_bias),
            at="ear.0.0.fn.mha",
        ),
    ),
    case(
        "same-padding-at-stride-two",
        bug("shift", ". mix", Edit("(0, 0, 1, 1)", "(0, 0, 0, 1)"), at="stem.2"),
    ),
    case(
        "heads-merged-without-transpose",
        bug(
            "layout",
            ". to_out",
            Edit("mixed.transpose(1, 2).flatten(2)", "mixed.reshape(x.shape)"),
            at="text.1.back.fn",
        ),
    ),
    case(
        "no-residual",
        bug(
            "missing-op",
            ". /text.0.ff",
            Edit("return x + self.fn(", "return self.fn("),
            at="text.0.across",
        ),
    ),
    case(
        "pads-counted-as-positions",
        bug(
            "padding shift",
            ". /text.0",
            Edit("[(real.cumsum(1) - 1).clamp(min=0)]", "[: ids.shape[1]]"),
            at="prompt",
        ),
    ),
    case(
        "sees-one-token-ahead",
        bug(
            "mask",
            ". back back.fn back.fn.share back.fn.to_out",
            Edit("steps > steps[:, None]", "steps > steps[:, None] + 1"),
            at="text.1",
        ),
    ),
    case(
        "fully-masked-rows",
        bug(
            "non-finite",
            ". share",
            Edit("torch.finfo(scores.dtype).min", "-torch.inf"),
            at="text.0.back.fn",
        ),
    ),
    case(
        "keys-in-bf16",
        bug(
            "precision",
            ". share",
            Edit("self.heads(k * half).mT", "self.heads(k * half).mT.bfloat16().to(q.dtype)"),
            at="text.1.across.fn",
        ),
    ),
    case(
        "folded-gains+norm-applied-twice",
        fold_gains,
        bug(
            "extra-op",
            ". ln fn",
            Edit("self.fn(self.ln(x),", "self.fn(self.ln(self.ln(x)),"),
            at="text.0.back",
        ),
    ),
    case("bf16+tanh-gelu", bug(*TANH, at="ear.1.1.fn.1"), BF16),
]
