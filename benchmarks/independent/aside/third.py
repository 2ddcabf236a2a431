"""A small random encoder of long texts: torch's dense encoder against transformers' Longformer.

The reference has fused Q, K and V, and a full mask that holds the window and the global tokens,
which a side input marks. The port pads the rows to a multiple of its window, scores overlapping
chunks, and gives the global tokens three projections of their own.
"""

import numpy as np
import torch
from torch import nn

from benchmarks.independent.calls import as_torch, call_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, loaded, randomise, renamed, tokens

LAYERS, WIDTH, HEADS, INNER = 2, 24, 3, 40
VOCABULARY, POSITIONS, PAD = 70, 32, 1
REACH = 4  # on each side
LENGTHS, QUESTIONS = (21, 13, 18), (3, 1, 2)  # the tokens of a row's question are global
NAMES = {
    r"^words": "embeddings.word_embeddings",
    r"^positions": "embeddings.position_embeddings",
    r"^norm": "embeddings.LayerNorm",
    r"^encoder\.layers": "encoder.layer",
    r"self_attn\.out_proj": "attention.output.dense",
    r"norm1": "attention.output.LayerNorm",
    r"linear1": "intermediate.dense",
    r"linear2": "output.dense",
    r"norm2": "output.LayerNorm",
}
PROJECTIONS = ("query", "key", "value")
ATTENTION = "encoder.layer.{}.attention.self"
AROUND_ATTENTION = each(
    LAYERS,
    ATTENTION,
    "encoder.layer.{}.attention.output",
    "encoder.layer.{}.attention.output.dense",
)


class DenseEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, INNER, 0.0, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)

    def forward(self, ids, real, is_global):
        index = torch.arange(ids.shape[1])
        near = (index[:, None] - index).abs() <= REACH
        seen = (near | is_global[:, None] | is_global[:, :, None]) & real[:, None]
        hidden = self.norm(self.words(ids) + self.positions(index))
        return self.encoder(hidden, mask=~seen.repeat_interleave(HEADS, dim=0))


def cand_call(model, ids, real, is_global):
    ids, real, is_global = (as_torch(value, model).long() for value in (ids, real, is_global))
    return model(ids, attention_mask=real, global_attention_mask=is_global).last_hidden_state


def cand_call_all_local(model, ids, real, is_global):
    ids, real = (as_torch(value, model).long() for value in (ids, real))
    return model(ids, attention_mask=real).last_hidden_state


def converted(reference, first_row):
    state = renamed(reference.state_dict(), NAMES)
    for layer in range(LAYERS):
        for kind in ("weight", "bias"):
            fused = state.pop(f"encoder.layer.{layer}.self_attn.in_proj_{kind}")
            for name, part in zip(PROJECTIONS, fused.chunk(3)):
                state[f"{ATTENTION.format(layer)}.{name}.{kind}"] = part
                state[f"{ATTENTION.format(layer)}.{name}_global.{kind}"] = part
    table = torch.zeros(POSITIONS + PAD + 1, WIDTH)
    table[first_row : first_row + POSITIONS] = reference.positions.weight.detach()
    state["embeddings.position_embeddings.weight"] = table
    state["embeddings.token_type_embeddings.weight"] = torch.zeros(1, WIDTH)
    return state


def make_candidate(**changes):
    from transformers import LongformerConfig, LongformerModel

    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "intermediate_size": INNER,
        "max_position_embeddings": POSITIONS + PAD + 1,
        "type_vocab_size": 1,
        "pad_token_id": PAD,
        "attention_window": 2 * REACH,
        "layer_norm_eps": 1e-5,
    }
    torch.manual_seed(0)
    return LongformerModel(LongformerConfig(**{**settings, **changes}), add_pooling_layer=False)


def build(skip=None, first_row=PAD + 1, call=cand_call, **changes):
    reference = randomise(DenseEncoder())
    candidate = loaded(make_candidate(**changes), converted(reference, first_row), skip)
    index = np.arange(max(LENGTHS))
    real, is_global = (index < np.array(ends)[:, None] for ends in (LENGTHS, QUESTIONS))
    ids = np.where(real, tokens(*real.shape, VOCABULARY), PAD)
    return Case(reference, candidate, (ids, real, is_global), call_torch, call, real)


def clean_port():
    return build()


def clean_mlp_in_chunks():
    """Each MLP runs three times, on eight positions."""
    return build(chunk_size_feed_forward=2 * REACH)


def global_projections_not_loaded():
    """The reference has none, and they should be copies of the local ones."""
    # The reference's attention is one call.
    patterns = [ATTENTION, *(f"{ATTENTION}.{name}_global" for name in PROJECTIONS)]
    return build(skip="_global").expect(each(LAYERS, *patterns), ["weight-differs"])


def positions_copied_from_the_first_row():
    """The port counts its positions from the one after the pad's id."""
    places = ["embeddings.position_embeddings"]
    return build(first_row=0).expect(places, ["shift", "weight-differs", "weight-permuted"])


def window_given_for_one_side():
    """The port's setting counts both."""
    places = AROUND_ATTENTION + each(LAYERS, f"{ATTENTION}.query_global")  # the next to run
    return build(attention_window=REACH).expect(places, ["mask"])


def tanh_form_of_gelu():
    ends = ("", ".intermediate_act_fn")
    places = each(LAYERS, *(f"encoder.layer.{{}}.intermediate{end}" for end in ends))
    # The reference's activation is functional code.
    places += each(LAYERS, "encoder.layer.{}.output", "encoder.layer.{}.output.dense")
    return build(hidden_act="gelu_new").expect(places, ["activation"])


def global_tokens_not_passed_on():
    return build(call=cand_call_all_local).expect(["", *AROUND_ATTENTION], ["mask", "inputs"])


def norm_before_the_sum():
    """After each MLP, the branch alone is normalised."""
    from transformers.models.longformer.modeling_longformer import LongformerOutput

    class Output(LongformerOutput):
        def forward(self, inner, residual):
            return residual + self.LayerNorm(self.dense(inner))

    case = build()
    for layer in case.candidate.encoder.layer:
        rewrite(layer.output, Output)
    places = each(LAYERS, "encoder.layer.{}.output", "encoder.layer.{}.output.LayerNorm")
    return case.expect(places, ["op-order"])


BUILDERS = [
    clean_port,
    clean_mlp_in_chunks,
    global_projections_not_loaded,
    positions_copied_from_the_first_row,
    window_given_for_one_side,
    tanh_form_of_gelu,
    global_tokens_not_passed_on,
    norm_before_the_sum,
]
