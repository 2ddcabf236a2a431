"""A small random decoder: x-transformers on padded rows, against a Llama on one packed row.

x-transformers fuses the gate with the up projection, rotates pairs and not halves, and tiles its
KV heads where Llama repeats each. Its norm is `normalize` times a constant, with no epsilon.
"""

import numpy as np
import torch

from benchmarks.independent.calls import as_torch
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, randomise, swap, tokens

LAYERS, WIDTH, VOCABULARY = 2, 48, 120
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 32
LENGTHS = (11, 5, 8)
BY_KV_HEAD = [0, 2, 1, 3]  # the reference's query heads, with those that share keys side by side
ATTENTION = each(LAYERS, "model.layers.{}.self_attn", "model.layers.{}.self_attn.o_proj")


def ref_call(model, ids, real):
    return model(as_torch(ids, model), mask=as_torch(real, model))


def run_packed(model, ids, real, **arguments):
    """The real tokens as one row. Their logits go back to padded rows, with zeros for the pads."""
    real = as_torch(real, model)
    row = as_torch(ids, model)[real]
    logits = model(row[None], use_cache=False, **arguments).logits[0]
    padded = logits.new_zeros(*real.shape, VOCABULARY)
    padded[real] = logits
    return padded


def cand_call(model, ids, real):
    """transformers starts a new document wherever the positions start again."""
    _, positions = as_torch(real, model).nonzero(as_tuple=True)
    return run_packed(model, ids, real, position_ids=positions[None])


def cand_call_with_running_positions(model, ids, real):
    documents, _ = as_torch(real, model).nonzero(as_tuple=True)
    visible = (documents[:, None] == documents).tril()
    return run_packed(model, ids, real, attention_mask=visible[None, None])


def cand_call_with_a_mask_of_ones(model, ids, real):
    _, positions = as_torch(real, model).nonzero(as_tuple=True)
    ones = torch.ones_like(positions)
    return run_packed(model, ids, real, position_ids=positions[None], attention_mask=ones[None])


def make_reference():
    x_transformers = library("x_transformers")
    layers = x_transformers.Decoder(
        dim=WIDTH,
        depth=LAYERS,
        heads=HEADS,
        attn_kv_heads=KV_HEADS,
        attn_dim_head=HEAD_SIZE,
        rotary_pos_emb=True,
        use_rmsnorm=True,
        ff_glu=True,
        ff_swish=True,
        ff_mult=2,
    )
    model = randomise(
        x_transformers.TransformerWrapper(num_tokens=VOCABULARY, max_seq_len=32, attn_layers=layers)
    )
    for name, weight in model.named_parameters():
        if name.endswith(".g"):  # the gain of a norm
            weight.data += 1
    return model


def pairs_to_halves(weight):
    return weight.reshape(-1, HEAD_SIZE // 2, 2, WIDTH).transpose(1, 2).reshape(weight.shape)


def converted_attention(attention, head_order):
    query = attention.to_q.weight.reshape(HEADS, HEAD_SIZE, WIDTH)[head_order]
    output = attention.to_out.weight.reshape(WIDTH, HEADS, HEAD_SIZE)[:, head_order]
    return {
        "self_attn.q_proj.weight": pairs_to_halves(query.flatten(0, 1)),
        "self_attn.k_proj.weight": pairs_to_halves(attention.to_k.weight),
        "self_attn.v_proj.weight": attention.to_v.weight,
        "self_attn.o_proj.weight": output.flatten(1),
    }


def converted_mlp(mlp):
    state = {}
    for kind in ("weight", "bias"):
        up, gate = getattr(mlp.ff[0].proj, kind).chunk(2)
        state[f"mlp.up_proj.{kind}"] = up
        state[f"mlp.gate_proj.{kind}"] = gate
        state[f"mlp.down_proj.{kind}"] = getattr(mlp.ff[-1], kind)
    return state


def converted(reference, head_order):
    state = {
        "model.embed_tokens.weight": reference.token_emb.emb.weight,
        "model.norm.weight": reference.attn_layers.final_norm.g,
        "lm_head.weight": reference.to_logits.weight,
    }
    for layer in range(LAYERS):
        attention_norms, attention, _ = reference.attn_layers.layers[2 * layer]
        mlp_norms, mlp, _ = reference.attn_layers.layers[2 * layer + 1]
        block = converted_attention(attention, head_order) | converted_mlp(mlp)
        block["input_layernorm.weight"] = attention_norms[0].g
        block["post_attention_layernorm.weight"] = mlp_norms[0].g
        state |= {f"model.layers.{layer}.{key}": value for key, value in block.items()}
    return state


def build(call=cand_call, head_order=BY_KV_HEAD, skip=None, epsilon=0.0, base=10_000.0):
    from transformers import LlamaConfig, LlamaForCausalLM

    reference = make_reference()
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD_SIZE,
        mlp_bias=True,
        rms_norm_eps=epsilon,
        rope_parameters={"rope_type": "default", "rope_theta": base},
        attn_implementation="sdpa",
    )
    candidate = loaded(LlamaForCausalLM(config), converted(reference, head_order), skip)
    real = np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]
    ids = tokens(*real.shape, VOCABULARY) * real
    return Case(reference, candidate, (ids, real), ref_call, call, real)


def clean_port():
    return build()


def clean_running_positions():
    """The positions run on through the row. Q and K differ, but a score depends on distance."""
    return build(cand_call_with_running_positions)


def documents_see_each_other():
    """Given a mask of ones, transformers does not look for the ends of the documents."""
    return build(cand_call_with_a_mask_of_ones).expect(ATTENTION, ["mask"])


def gate_and_up_exchanged():
    case = build()
    for layer in case.candidate.model.layers:
        swap(layer.mlp.gate_proj, layer.mlp.up_proj)
    places = each(
        LAYERS, *(f"model.layers.{{}}.mlp{end}" for end in ("", ".gate_proj", ".up_proj"))
    )
    return case.expect(places, ["weight-permuted"])


def heads_not_regrouped():
    """Two of the query heads meet the wrong keys."""
    places = ATTENTION + each(LAYERS, "model.layers.{}.self_attn.q_proj")
    return build(head_order=list(range(HEADS))).expect(places, ["layout", "weight-permuted"])


def norm_not_loaded():
    place = "model.layers.1.post_attention_layernorm"
    return build(skip=place).expect([place], ["weight-differs"])


def rope_base():
    return build(base=500_000.0).expect([*ATTENTION, "model.rotary_emb"], ["rope"])


def norm_epsilon():
    norms = each(
        LAYERS, "model.layers.{}.input_layernorm", "model.layers.{}.post_attention_layernorm"
    )
    return build(epsilon=1e-5).expect([*norms, "model.norm"], ["norm-epsilon"])


BUILDERS = [
    clean_port,
    clean_running_positions,
    documents_see_each_other,
    gate_and_up_exchanged,
    heads_not_regrouped,
    norm_not_loaded,
    rope_base,
    norm_epsilon,
]
