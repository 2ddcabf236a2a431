"""A small random gated delta network in transformers: Qwen3-Next against Qwen3.5.

The reference runs the delta rule in chunks of 64 tokens, and the port runs it token by token. The
reference has two fused projections with their rows grouped by key head, and the port has four.
"""

from functools import partial
from unittest import mock

import torch

from benchmarks.independent.calls import as_torch
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, loaded, randomise, swap, tokens

WIDTH, VOCABULARY, LENGTH = 32, 120, 70
DELTA_LAYERS = 2
KEY_HEADS, KEY_SIZE, VALUE_HEADS, VALUE_SIZE = 2, 8, 4, 12
GROUP = VALUE_HEADS // KEY_HEADS
SETTINGS = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 56,
    "num_hidden_layers": DELTA_LAYERS + 1,
    "layer_types": ["linear_attention"] * DELTA_LAYERS + ["full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": KEY_HEADS,
    "linear_key_head_dim": KEY_SIZE,
    "linear_num_value_heads": VALUE_HEADS,
    "linear_value_head_dim": VALUE_SIZE,
}
RULE = each(DELTA_LAYERS, "layers.{}.linear_attn", "layers.{}.linear_attn.norm")


def qwen3_5():
    from transformers.models.qwen3_5 import modeling_qwen3_5

    return modeling_qwen3_5


def recurrent_rule(query, key, value, **arguments):
    return qwen3_5().torch_recurrent_gated_delta_rule(query, key, value, **arguments)


def ref_call(model, ids):
    return model(as_torch(ids, model), use_cache=False).last_hidden_state


def cand_call(model, ids, rule=recurrent_rule):
    """transformers has no setting that chooses its recurrent rule for a whole sequence."""
    with mock.patch.object(qwen3_5(), "torch_chunk_gated_delta_rule", rule):
        return ref_call(model, ids)


def cand_call_with_a_cache(model, ids):
    """All but three tokens as a prompt, and then one at a time."""
    cache, hidden = None, []
    for part in as_torch(ids, model).split([LENGTH - 3, 1, 1, 1], dim=1):
        output = model(part, cache=cache, use_cache=True)
        cache = output.cache
        hidden.append(output.last_hidden_state)
    return torch.cat(hidden, dim=1)


def make_reference():
    from transformers import Qwen3NextConfig, Qwen3NextModel

    model = randomise(Qwen3NextModel(Qwen3NextConfig(**SETTINGS, num_experts=0)), gain=0)
    for layer in model.layers[:DELTA_LAYERS]:
        layer.linear_attn.norm.weight.data += 1  # the other norms add this 1 themselves
        layer.linear_attn.dt_bias.data -= 2  # a slow decay, so that a chunk's state is carried on
    return model


def by_key_head(fused, sizes):
    """The parts of a weight that has `sizes` rows of each, for one key head after another."""
    heads = fused.reshape(KEY_HEADS, -1, WIDTH)
    return [part.flatten(0, 1) for part in heads.split(sizes, dim=1)]


def end_to_end(fused, sizes):
    return fused.split([KEY_HEADS * size for size in sizes])


def converted(reference, split_qkvz):
    state = reference.state_dict()
    for prefix in each(DELTA_LAYERS, "layers.{}.linear_attn.in_proj_"):
        sizes = [KEY_SIZE, KEY_SIZE, GROUP * VALUE_SIZE, GROUP * VALUE_SIZE]
        query, key, value, gate = split_qkvz(state.pop(prefix + "qkvz.weight"), sizes)
        strength, step = by_key_head(state.pop(prefix + "ba.weight"), [GROUP, GROUP])
        state[prefix + "qkv.weight"] = torch.cat([query, key, value])
        state[prefix + "z.weight"] = gate
        state[prefix + "b.weight"] = strength
        state[prefix + "a.weight"] = step
    return state


def build(split_qkvz=by_key_head, skip=None, rule=recurrent_rule, **changes):
    reference = make_reference()
    model = qwen3_5().Qwen3_5TextModel(qwen3_5().Qwen3_5TextConfig(**SETTINGS, **changes))
    candidate = loaded(model, converted(reference, split_qkvz), skip)
    inputs = (tokens(2, LENGTH, VOCABULARY),)
    return Case(reference, candidate, inputs, ref_call, partial(cand_call, rule=rule))


def in_delta_layers(*names):
    return each(DELTA_LAYERS, *(f"layers.{{}}.linear_attn.{name}" for name in names))


def clean_port():
    return build()


def clean_prompt_then_steps():
    case = build()
    case.cand_call = cand_call_with_a_cache
    return case


def split_ignores_the_heads():
    places = in_delta_layers("in_proj_qkv", "in_proj_z")
    return build(split_qkvz=end_to_end).expect(places, ["weight-permuted", "layout"])


def a_and_b_exchanged():
    case = build()
    for layer in case.candidate.layers[:DELTA_LAYERS]:
        swap(layer.linear_attn.in_proj_a, layer.linear_attn.in_proj_b)
    return case.expect(in_delta_layers("in_proj_a", "in_proj_b"), ["weight-permuted"])


def step_bias_not_loaded():
    """In the second layer alone."""
    weight = "layers.1.linear_attn.dt_bias"
    return build(skip=weight).expect([weight, *RULE[2:]], ["weight-differs"])


def keys_and_queries_not_normalised():
    def rule(query, key, value, **arguments):
        arguments["use_qk_l2norm_in_kernel"] = False
        return recurrent_rule(query, key, value, **arguments)

    return build(rule=rule).expect(RULE, ["missing-op"])


def key_heads_tiled():
    def rule(query, key, value, **arguments):
        query = query.repeat(1, 1, GROUP, 1)
        key = key.repeat(1, 1, GROUP, 1)
        return recurrent_rule(query, key, value, **arguments)

    return build(rule=rule).expect(RULE, ["layout"])


def half_of_each_head_rotated():
    """The reference rotates a quarter."""
    places = ["rotary_emb", "layers.2.self_attn", "layers.2.self_attn.o_proj"]
    return build(partial_rotary_factor=0.5).expect(places, ["rope"])


BUILDERS = [
    clean_port,
    clean_prompt_then_steps,
    split_ignores_the_heads,
    a_and_b_exchanged,
    step_bias_not_loaded,
    keys_and_queries_not_normalised,
    key_heads_tiled,
    half_of_each_head_rotated,
]
