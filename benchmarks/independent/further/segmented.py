"""A small random Griffin: transformers' RecurrentGemma against recurrentgemma's Flax linen model.

The reference takes padded rows and steps its recurrence in a Python loop. The port takes all the
texts in one row, with a side input of positions that start again at each, and scans. Its gate and
up projections are one stacked weight, and its convolution is a sum of shifted copies.
"""

from unittest import mock

import numpy as np
import torch

from benchmarks.independent.calls import as_torch
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, normal, randomise, tokens

WIDTH, RECURRENT_WIDTH, INNER, HEADS = 32, 24, 40, 2
VOCABULARY, WINDOW, CAP = 90, 5, 30.0
KINDS = ("recurrent", "attention", "recurrent")
LAYERS = len(KINDS)
LENGTHS = (9, 4, 7)
RECURRENT_BLOCKS = ("blocks.0.recurrent_block", "blocks.2.recurrent_block")


def ref_call(model, ids, real):
    mask = as_torch(real, model)
    return model(as_torch(ids, model), attention_mask=mask, use_cache=False).logits


def run_packed(model, ids, real, positions):
    """The logits go back to the rows that their tokens came from."""
    import jax.numpy as jnp

    row = jnp.asarray(ids[real][None])
    logits, _ = model(row, jnp.asarray(positions[None]), return_cache=False)
    padded = jnp.zeros((*real.shape, VOCABULARY), logits.dtype)
    return padded.at[np.nonzero(real)].set(logits[0])


def cand_call(model, ids, real):
    return run_packed(model, ids, real, np.nonzero(real)[1])


def cand_call_counting_on(model, ids, real):
    return run_packed(model, ids, real, np.arange(real.sum()))


def make_reference():
    from transformers import RecurrentGemmaConfig, RecurrentGemmaForCausalLM

    config = RecurrentGemmaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        lru_width=RECURRENT_WIDTH,
        intermediate_size=2 * INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=1,
        block_types=KINDS,
        attention_window_size=WINDOW,
        logits_soft_cap=CAP,
    )
    model = randomise(RecurrentGemmaForCausalLM(config), gain=0.0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("recurrent_param"):  # so that the state lasts for several steps
                weight.copy_(torch.tensor(normal(RECURRENT_WIDTH) - 3))
            elif name.endswith("gate_weight"):
                weight *= weight.shape[-1] ** 0.5
    return model


def array(tensor):
    return tensor.detach().numpy()


def dense(linear):
    bias = {} if linear.bias is None else {"bias": array(linear.bias)}
    return {"kernel": array(linear.weight).T, **bias}


def converted_recurrence(block):
    unit, conv = block.rg_lru, block.conv_1d
    return {
        **{name: dense(getattr(block, name)) for name in ("linear_x", "linear_y", "linear_out")},
        "conv_1d": {"w": array(conv.weight)[:, 0].T, "b": array(conv.bias)},
        "rg_lru": {
            "a_param": array(unit.recurrent_param),
            "input_gate": {"w": array(unit.input_gate_weight), "b": array(unit.input_gate_bias)},
            "a_gate": {
                "w": array(unit.recurrent_gate_weight),
                "b": array(unit.recurrent_gate_bias),
            },
        },
    }


def converted_attention(block):
    names = {"proj_q": "q_proj", "proj_k": "k_proj", "proj_v": "v_proj", "proj_final": "o_proj"}
    return {new: dense(getattr(block, old)) for new, old in names.items()}


def converted_mlp(mlp):
    halves = dense(mlp.gate_proj), dense(mlp.up_proj)
    stacked = {
        "w": np.stack([half["kernel"] for half in halves]),
        "b": np.stack([half["bias"] for half in halves])[:, None, None],
    }
    return {"ffw_up": stacked, "ffw_down": dense(mlp.down_proj)}


def converted(model):
    mixers = {"recurrent": converted_recurrence, "attention": converted_attention}
    params = {
        "embedder": {"input_embedding": array(model.embed_tokens.weight)},
        "final_norm": {"scale": array(model.final_norm.weight)},
    }
    for index, (kind, layer) in enumerate(zip(KINDS, model.layers)):
        params[f"blocks.{index}"] = {
            "temporal_pre_norm": {"scale": array(layer.temporal_pre_norm.weight)},
            f"{kind}_block": mixers[kind](layer.temporal_block),
            "channel_pre_norm": {"scale": array(layer.channel_pre_norm.weight)},
            "mlp_block": converted_mlp(layer.mlp_block),
        }
    return params


def package():
    return library("recurrentgemma.jax")


def make_config(scan, **changes):
    common = library("recurrentgemma.common")
    config = common.GriffinConfig(
        vocab_size=VOCABULARY,
        width=WIDTH,
        lru_width=RECURRENT_WIDTH,
        mlp_expanded_width=INNER,
        num_heads=HEADS,
        block_types=tuple(common.TemporalBlockType[kind.upper()] for kind in KINDS),
        embeddings_scale_by_sqrt_dim=True,
        attention_window_size=WINDOW - 1,  # it does not count the query's own token
        logits_soft_cap=CAP,
        scan_type=common.ScanType[scan],
    )
    return config._replace(**changes)


def build(edit=None, model_class=None, call=cand_call, scan="LINEAR_NATIVE", **changes):
    import jax

    reference = make_reference()
    params = converted(reference.model)
    if edit:
        edit(params)
    model_class = model_class or package().Griffin
    model = model_class(make_config(scan, **changes), gradient_checkpointing=False)
    candidate = model.bind({"params": jax.tree.map(jax.numpy.array, params)})
    real = np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]
    ids = tokens(*real.shape, VOCABULARY) * real
    return Case(reference, candidate, (ids, real), ref_call, call, real)


def clean_port():
    return build()


def clean_associative_scan():
    """The recurrence is taken as a tree of pairs, and no step of it is one of the reference's."""
    return build(scan="ASSOCIATIVE_NATIVE")


def gate_blocks_transposed():
    """The square blocks of the recurrence's gate are transposed, as a linear layer's would be."""

    def edit(params):
        for index in (0, 2):
            gate = params[f"blocks.{index}"]["recurrent_block"]["rg_lru"]["a_gate"]
            gate["w"] = gate["w"].swapaxes(1, 2)

    ends = ("rg_lru", "rg_lru.a_gate", "rg_lru.a_gate.w")  # the reference's gates are no modules
    places = [f"{block}.{end}" for block in RECURRENT_BLOCKS for end in ends]
    return build(edit).expect(places, ["weight-transposed"])


def up_stacked_before_gate():
    def edit(params):
        for index in range(LAYERS):
            mlp = params[f"blocks.{index}"]["mlp_block"]
            mlp["ffw_up"] = {name: value[::-1] for name, value in mlp["ffw_up"].items()}

    ends = ("", ".ffw_up", ".ffw_up.w", ".ffw_up.b")  # the reference has no stacked result
    places = each(LAYERS, *(f"blocks.{{}}.mlp_block{end}" for end in ends))
    return build(edit).expect(places, ["weight-permuted"])


def window_copied_as_it_is():
    """So each query sees one token more."""
    places = ["blocks.1.attention_block", "blocks.1.attention_block.proj_final"]
    return build(attention_window_size=WINDOW).expect(places, ["mask"])


def embeddings_not_scaled():
    """The flag has the value that the library's presets for Griffin and Hawk have."""
    places = ["embedder", "blocks.0", "blocks.0.temporal_pre_norm"]
    return build(embeddings_scale_by_sqrt_dim=False).expect(places, ["scale"])


def positions_not_restarted():
    """The row is read as one text, so each text sees the end of the one before."""
    ends = ("", ".conv_1d", ".rg_lru")
    places = [f"{block}{end}" for block in RECURRENT_BLOCKS for end in ends]
    places += ["", "blocks.1.attention_block", "blocks.1.attention_block.proj_final"]
    return build(call=cand_call_counting_on).expect(places, ["mask", "shift", "inputs"])


def residual_after_the_norm():
    """The MLP's result is added to its normalised input."""
    modules = library("recurrentgemma.jax.modules")

    class Block(modules.ResidualBlock):
        def __call__(self, hidden, positions, cache, return_cache):
            normed = self.temporal_pre_norm(hidden)
            mixed, cache = self.temporal_block(normed, positions, cache, return_cache=return_cache)
            hidden = self.channel_pre_norm(hidden + mixed)
            return hidden + self.mlp(hidden), cache

    class Model(package().Griffin):
        def setup(self):
            with mock.patch.object(modules, "ResidualBlock", Block):
                super().setup()

    places = [*each(LAYERS, "blocks.{}"), "final_norm"]
    places += [f"blocks.{index}.temporal_pre_norm" for index in range(1, LAYERS)]
    return build(model_class=Model).expect(places, ["extra-op", "op-order"])


BUILDERS = [
    clean_port,
    clean_associative_scan,
    gate_blocks_transposed,
    up_stacked_before_gate,
    window_copied_as_it_is,
    embeddings_not_scaled,
    positions_not_restarted,
    residual_after_the_norm,
]
