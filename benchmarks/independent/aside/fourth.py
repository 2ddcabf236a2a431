"""A small random WavLM on sounds of unequal length: s3prl's against transformers'.

The reference takes one sound at a time at its own length, with time first in its layers. The port
takes the padded batch, and works out from a mask of the samples which frames are real.
"""

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize, rnn

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, normal, randomise, renamed, swap

LAYERS, WIDTH, HEADS, INNER = 3, 24, 2, 36
CHANNELS, KERNELS, STRIDES = (10, 12, 14), (10, 3, 2), (5, 2, 2)
POSITION_KERNEL, POSITION_GROUPS = 8, 4
BUCKETS, DISTANCE = 16, 20
SAMPLES = (310, 470, 205)
NAMES = {
    r"(conv_layers\.\d)\.0": r"\1.conv",
    r"(conv_layers\.\d)\.2\.1": r"\1.layer_norm",
    r"^layer_norm": "feature_projection.layer_norm",
    r"^post_extract_proj": "feature_projection.projection",
    r"^mask_emb": "masked_spec_embed",
    r"pos_conv\.0": "pos_conv_embed.conv",
    r"weight_g$": "parametrizations.weight.original0",
    r"weight_v$": "parametrizations.weight.original1",
    r"self_attn_layer_norm": "layer_norm",
    r"self_attn": "attention",
    r"relative_attention_bias": "rel_attn_embed",
    r"grep_linear": "gru_rel_pos_linear",
    r"grep_a": "gru_rel_pos_const",
    r"fc1": "feed_forward.intermediate_dense",
    r"fc2": "feed_forward.output_dense",
}
ATTENTIONS = each(LAYERS, "encoder.layers.{}.attention")


def ref_call(model, sounds, real):
    lengths = as_torch(real, model).sum(1).tolist()
    features = [
        model.extract_features(sound[None, :length])[0][0]
        for sound, length in zip(as_torch(sounds, model), lengths)
    ]
    return rnn.pad_sequence(features, batch_first=True)


def cand_call(model, sounds, real):
    mask = as_torch(real, model).long()
    return model(as_torch(sounds, model), attention_mask=mask).last_hidden_state


def cand_call_unmasked(model, sounds, real):
    return model(as_torch(sounds, model)).last_hidden_state


def make_reference():
    package = library("s3prl.upstream.wavlm.WavLM")
    settings = {
        "extractor_mode": "layer_norm",
        "conv_feature_layers": str(list(zip(CHANNELS, KERNELS, STRIDES))),
        "encoder_layers": LAYERS,
        "encoder_embed_dim": WIDTH,
        "encoder_ffn_embed_dim": INNER,
        "encoder_attention_heads": HEADS,
        "layer_norm_first": True,
        "conv_pos": POSITION_KERNEL,
        "conv_pos_groups": POSITION_GROUPS,
        "relative_position_embedding": True,
        "gru_rel_pos": True,
        "num_buckets": BUCKETS,
        "max_distance": DISTANCE,
    }
    model = randomise(package.WavLM(package.WavLMConfig(settings)))
    nn.init.constant_(model.encoder.pos_conv[0].weight_g[..., ::2], 1.5)  # so that it matters
    return model


def make_candidate(**changes):
    from transformers import WavLMConfig, WavLMModel

    settings = {
        "feat_extract_norm": "layer",
        "conv_dim": CHANNELS,
        "conv_kernel": KERNELS,
        "conv_stride": STRIDES,
        "num_hidden_layers": LAYERS,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_attention_heads": HEADS,
        "do_stable_layer_norm": True,
        "num_conv_pos_embeddings": POSITION_KERNEL,
        "num_conv_pos_embedding_groups": POSITION_GROUPS,
        "num_buckets": BUCKETS,
        "max_bucket_distance": DISTANCE,
    }
    torch.manual_seed(0)
    return WavLMModel(WavLMConfig(**{**settings, **changes}))


def build(skip=None, call=cand_call, **changes):
    reference = make_reference()
    candidate = loaded(make_candidate(**changes), renamed(reference.state_dict(), NAMES), skip)
    frames = samples = np.array(SAMPLES)[:, None]
    for kernel, stride in zip(KERNELS, STRIDES):
        frames = (frames - kernel) // stride + 1
    real, counted = (np.arange(lengths.max()) < lengths for lengths in (samples, frames))
    return Case(reference, candidate, (normal(*real.shape) * real, real), ref_call, call, counted)


def clean_port():
    return build()


def clean_weight_norm_folded():
    """The positions' convolution has one plain kernel, for a direction and a length."""
    case = build()
    parametrize.remove_parametrizations(case.candidate.encoder.pos_conv_embed.conv, "weight")
    return case


def gate_constants_not_loaded():
    """They are bare parameters, which the converter passes over."""
    places = [f"{path}{end}" for path in ATTENTIONS for end in ("", ".gru_rel_pos_const")]
    return build(skip="gru_rel_pos_const").expect(places, ["weight-differs"])


def norms_of_each_layer_exchanged():
    case = build()
    for layer in case.candidate.encoder.layers:
        swap(layer.layer_norm, layer.final_layer_norm)
    places = each(LAYERS, "encoder.layers.{}.layer_norm", "encoder.layers.{}.final_layer_norm")
    return case.expect(places, ["weight-permuted"])


def bucket_distance_left_at_its_default():
    """Unlisted: far frames fall into other buckets of the relative bias, which all layers use."""
    places = [*ATTENTIONS, f"{ATTENTIONS[0]}.rel_attn_embed"]
    return build(max_bucket_distance=800).expect(places, ["unknown", "shift"])


def norms_after_the_sums():
    """The default, which suits the base model. The last norm then runs before the layers."""
    ends = ("", ".attention", ".layer_norm", ".feed_forward", ".final_layer_norm")
    places = each(LAYERS, *(f"encoder.layers.{{}}{end}" for end in ends))
    case = build(do_stable_layer_norm=False)
    causes = ["op-order", "extra-op", "missing-op"]
    return case.expect(["encoder", "encoder.layer_norm", *places], causes)


def mask_not_passed():
    """The pads' frames reach the real ones, through the positions' convolution and attention."""
    places = ["", "encoder", "encoder.pos_conv_embed", "encoder.pos_conv_embed.conv", *ATTENTIONS]
    return build(call=cand_call_unmasked).expect(places, ["padding", "mask"])


def spare_frame_cut_from_the_start():
    """The positions' kernel is even, so it gives one frame too many. The last should go."""
    from transformers.models.wavlm.modeling_wavlm import WavLMSamePadLayer

    class Crop(WavLMSamePadLayer):
        def forward(self, frames):
            return frames[..., 1:]

    case = build()
    rewrite(case.candidate.encoder.pos_conv_embed.padding, Crop)
    return case.expect(["encoder.pos_conv_embed.padding"], ["shift"])


BUILDERS = [
    clean_port,
    clean_weight_norm_folded,
    gate_constants_not_loaded,
    norms_of_each_layer_exchanged,
    bucket_distance_left_at_its_default,
    norms_after_the_sums,
    mask_not_passed,
    spare_frame_cut_from_the_start,
]
