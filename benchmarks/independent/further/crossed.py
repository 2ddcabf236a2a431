"""A small random translator, with pads in source and target: Marian against `nn.Transformer`.

The reference has the batch first, three projections, and an attention that is written out. The
port has time first, and each attention is one fused call with Q, K and V in one weight. Its masks
are True where the reference's are False.
"""

import numpy as np
import torch
from torch import nn

from benchmarks.independent.calls import as_torch
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, loaded, randomise, renamed, swap, tokens

LAYERS, WIDTH, HEADS, INNER = 2, 32, 4, 56
VOCABULARY, POSITIONS = 90, 16
SOURCE_LENGTHS, TARGET_LENGTHS = (7, 12, 4), (9, 5, 6)
NAMES = {
    r"encoder\.embed_tokens": "source.words",
    r"encoder\.embed_positions": "source.positions",
    r"decoder\.embed_tokens": "target.words",
    r"decoder\.embed_positions": "target.positions",
    r"self_attn_layer_norm": "norm1",
    r"encoder_attn_layer_norm": "norm2",
    r"^(encoder.*)final_layer_norm": r"\1norm2",
    r"final_layer_norm": "norm3",
    r"encoder_attn": "multihead_attn",
    r"\.fc": ".linear",
    r"^(encoder|decoder)": r"transformer.\1",
}


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.scale = WIDTH**0.5

    def forward(self, ids):
        return self.words(ids) * self.scale + self.positions(torch.arange(len(ids)))[:, None]


class Translator(nn.Module):
    """Its ids and its result have time first."""

    def __init__(self, heads):
        super().__init__()
        self.source = Embeddings()
        self.target = Embeddings()
        self.transformer = nn.Transformer(WIDTH, heads, LAYERS, LAYERS, INNER, activation="gelu")
        self.transformer.encoder.norm = None  # Marian has no norm after either stack
        self.transformer.decoder.norm = None
        self.masks_memory = True

    def forward(self, source, target, source_pads, target_pads):
        future = torch.ones(len(target), len(target), dtype=torch.bool).triu(1)
        return self.transformer(
            self.source(source),
            self.target(target),
            tgt_mask=future,
            src_key_padding_mask=source_pads,
            tgt_key_padding_mask=target_pads,
            memory_key_padding_mask=source_pads if self.masks_memory else None,
        )


def ref_call(model, *inputs):
    source, source_real, target, target_real = (as_torch(value, model) for value in inputs)
    return model(
        input_ids=source,
        attention_mask=source_real,
        decoder_input_ids=target,
        decoder_attention_mask=target_real,
        use_cache=False,
    ).last_hidden_state


def cand_call(model, *inputs):
    source, source_real, target, target_real = (as_torch(value, model) for value in inputs)
    return model(source.T, target.T, source_real == 0, target_real == 0).transpose(0, 1)


def cand_call_with_a_longer_source(model, source, source_real, target, target_real):
    extra = (0, POSITIONS - source.shape[1])
    source = nn.functional.pad(as_torch(source, model), extra)
    source_real = nn.functional.pad(as_torch(source_real, model), extra)
    return cand_call(model, source, source_real, target, target_real)


def make_reference():
    from transformers import MarianConfig, MarianModel

    config = MarianConfig(
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        encoder_layers=LAYERS,
        decoder_layers=LAYERS,
        encoder_attention_heads=HEADS,
        decoder_attention_heads=HEADS,
        encoder_ffn_dim=INNER,
        decoder_ffn_dim=INNER,
        max_position_embeddings=POSITIONS,
        activation_function="gelu",
        scale_embedding=True,
        share_encoder_decoder_embeddings=False,
        pad_token_id=0,
        decoder_start_token_id=0,
        attn_implementation="eager",
    )
    return randomise(MarianModel(config))


def converted(reference, cross_order):
    state = renamed(reference.state_dict(), NAMES)
    for key in [key for key in state if ".q_proj." in key]:
        attention, kind = key.split(".q_proj.")
        order = cross_order if attention.endswith("multihead_attn") else "qkv"
        parts = [state.pop(f"{attention}.{letter}_proj.{kind}") for letter in order]
        state[f"{attention}.in_proj_{kind}"] = torch.cat(parts)
    return state


def padded_rows(lengths, seed):
    real = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return tokens(*real.shape, VOCABULARY, seed) * real, real


def build(call=cand_call, heads=HEADS, cross_order="qkv"):
    reference = make_reference()
    candidate = loaded(Translator(heads), converted(reference, cross_order))
    source, source_real = padded_rows(SOURCE_LENGTHS, seed=1)
    target, target_real = padded_rows(TARGET_LENGTHS, seed=2)
    inputs = (source, source_real, target, target_real)
    return Case(reference, candidate, inputs, ref_call, call, target_real)


def clean_port():
    return build()


def clean_source_padded_further():
    """The port alone pads its source to a fixed length."""
    return build(cand_call_with_a_longer_source)


def cross_keys_and_values_exchanged():
    ends = ("", ".in_proj_weight", ".in_proj_bias")
    places = each(LAYERS, *(f"transformer.decoder.layers.{{}}.multihead_attn{end}" for end in ends))
    return build(cross_order="qvk").expect(places, ["weight-permuted"])


def decoder_norms_exchanged():
    """The decoder's `norm2` is taken for the MLP's, which it is in the encoder."""
    case = build()
    for layer in case.candidate.transformer.decoder.layers:
        swap(layer.norm2, layer.norm3)
    patterns = [f"transformer.decoder.layers.{{}}.{name}" for name in ("norm2", "norm3")]
    return case.expect(each(LAYERS, *patterns), ["weight-permuted"])


def default_number_of_heads():
    places = each(
        LAYERS,
        "transformer.encoder.layers.{}.self_attn",
        "transformer.decoder.layers.{}.self_attn",
        "transformer.decoder.layers.{}.multihead_attn",
    )
    return build(heads=8).expect(places, ["layout"])


def norm_left_after_the_encoder():
    """`nn.Transformer` puts one there, and the checkpoint has no weights for it."""
    case = build()
    case.candidate.transformer.encoder.norm = nn.LayerNorm(WIDTH).eval()
    return case.expect(["transformer.encoder.norm", "transformer.encoder"], ["extra-op"])


def memory_not_masked():
    """The encoder is told of the source's pads, and the cross-attention is not."""
    case = build()
    case.candidate.masks_memory = False
    places = each(LAYERS, "transformer.decoder.layers.{}.multihead_attn")
    return case.expect(["", "transformer", *places], ["mask", "padding"])


def target_not_scaled():
    case = build()
    case.candidate.target.scale = 1.0
    places = ["target", "target.words", "target.positions"]
    return case.expect(places, ["scale"])


BUILDERS = [
    clean_port,
    clean_source_padded_further,
    cross_keys_and_values_exchanged,
    decoder_norms_exchanged,
    default_number_of_heads,
    norm_left_after_the_encoder,
    memory_not_masked,
    target_not_scaled,
]
