"""Two and two layers of whisper-tiny on a short sound: openai-whisper against transformers."""

import functools

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, fill_from_checkpoint, hub_config
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, renamed, swap

REPO = "openai/whisper-tiny"
LAYERS, FRAMES = 2, 100
IDS = [
    [50258, 50259, 50359, 50363, 440, 2853, 307, 3669, 293, 264, 4158, 13],
    [50258, 50259, 50359, 50363, 2425, 456, 11, 577, 366, 291, 965, 30],
]
NAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
}


def ref_call(model, mel, ids, real):
    return model(as_torch(mel, model), as_torch(ids, model))


def cand_call(model, mel, ids, real):
    ids, real = as_torch(ids, model), as_torch(real, model)
    return model(
        as_torch(mel, model), decoder_input_ids=ids, decoder_attention_mask=real, use_cache=False
    ).logits


def original(port):
    """The checkpoint is transformers', so the weights go from the port to the original."""
    whisper = library("whisper", "numba")
    dimensions = whisper.ModelDimensions(80, FRAMES, 384, 6, LAYERS, 51865, 448, 384, 6, LAYERS)
    state = renamed(port.state_dict(), NAMES)
    del state["proj_out.weight"]
    return loaded(whisper.Whisper(dimensions), state)


@functools.cache
def spectrograms():
    time = np.arange(FRAMES * 320) / 16000
    hiss = 0.02 * np.random.default_rng(0).standard_normal(time.shape)
    sounds = [
        np.sin(2 * np.pi * pitch * time * (1 + time)) * np.sin(5 * time) ** 2 + hiss
        for pitch in (140, 310)
    ]
    return np.stack(
        [
            library("whisper").log_mel_spectrogram(sound.astype(np.float32)).numpy()
            for sound in sounds
        ]
    )


def build(pads=0, **changes):
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"encoder_layers": LAYERS, "decoder_layers": LAYERS, "max_source_positions": FRAMES}
    port = WhisperForConditionalGeneration(hub_config(WhisperConfig, REPO, **sizes, **changes))
    reference = original(fill_from_checkpoint(port, REPO))
    ids, real = np.array(IDS), np.ones((2, 12), bool)
    real[1, 12 - pads :] = False
    ids[~real] = 50257
    return Case(
        reference, port, (spectrograms(), ids, real), ref_call, cand_call, real if pads else None
    )


def clean_port():
    return build()


def clean_padded_eager():
    case = build(pads=4)
    case.candidate.set_attn_implementation("eager")
    return case


def clean_bf16():
    case = build()
    case.candidate.bfloat16()
    return case


def activation():
    places = each(
        LAYERS, "model.encoder.layers.{}.activation_fn", "model.decoder.layers.{}.activation_fn"
    )
    return build(activation_function="gelu_new").expect(places, ["activation"])


def decoder_heads():
    places = [
        f"{layer}.{attention}{part}"
        for layer in each(LAYERS, "model.decoder.layers.{}")
        for attention in ("self_attn", "encoder_attn")
        for part in ("", ".out_proj")
    ]
    return build(decoder_attention_heads=4).expect(places, ["layout"])


def norms_swapped():
    """The norms before self-attention and cross-attention have each other's weights."""
    case = build()
    for layer in case.candidate.model.decoder.layers:
        swap(layer.self_attn_layer_norm, layer.encoder_attn_layer_norm)
    layer = "model.decoder.layers.{}."
    places = each(LAYERS, layer + "self_attn_layer_norm", layer + "encoder_attn_layer_norm")
    return case.expect(places, ["weight-permuted"])


def head_not_tied():
    """The original has no key for the head, so an untied one keeps its random start."""
    case = build()
    torch.manual_seed(0)
    case.candidate.proj_out.weight = torch.nn.Parameter(0.02 * torch.randn(51865, 384))
    return case.expect(["proj_out"], ["weight-differs"])


def half_the_scale():
    """The original scales Q and K by the fourth root each. The port does so to Q alone."""
    case = build()
    for layer in case.candidate.model.encoder.layers:
        layer.self_attn.scaling = 64**-0.25
    places = each(
        LAYERS, "model.encoder.layers.{}.self_attn", "model.encoder.layers.{}.self_attn.out_proj"
    )
    return case.expect(places, ["scale"])


def causal_cross_attention():
    case = build()
    for layer in case.candidate.model.decoder.layers:
        layer.encoder_attn.is_causal = True
    places = each(
        LAYERS,
        "model.decoder.layers.{}.encoder_attn",
        "model.decoder.layers.{}.encoder_attn.out_proj",
    )
    return case.expect(places, ["mask"])


BUILDERS = [
    clean_port,
    clean_padded_eager,
    clean_bf16,
    activation,
    decoder_heads,
    norms_swapped,
    head_not_tied,
    half_the_scale,
    causal_cross_attention,
]
