"""A small random GPT-2: the Flax block of flaxmodels under a scan, against OPT in transformers.

The reference has one block, with each weight stacked over the layers and Q, K and V in one kernel.
The port has a module for each layer, three projections, and two unused rows before its positions.
"""

from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, swap, tokens

LAYERS, WIDTH, HEADS, INNER = 4, 32, 4, 80
VOCABULARY, POSITIONS = 120, 24
SETTINGS = SimpleNamespace(
    n_positions=POSITIONS,
    n_embd=WIDTH,
    n_head=HEADS,
    n_inner=INNER,
    attn_pdrop=0.0,
    resid_pdrop=0.0,
    scale_attn_weights=True,
    activation_function="gelu_new",
    layer_norm_epsilon=1e-5,
)
PROJECTIONS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


def ref_call(model, ids):
    import jax.numpy as jnp

    return model(jnp.asarray(ids))


def cand_call(model, ids):
    return model(as_torch(ids, model), use_cache=False).last_hidden_state


def cand_call_left_padded(model, ids):
    ids = torch.nn.functional.pad(as_torch(ids, model), (3, 0))
    return model(ids, attention_mask=ids != 0, use_cache=False).last_hidden_state[:, 3:]


def make_reference():
    import jax
    from flax import linen

    block = library("flaxmodels.gpt2.gpt2").GPT2Block
    stack = linen.scan(
        block, variable_axes={"params": 0}, split_rngs={"params": True}, length=LAYERS
    )

    class ScannedGPT2(linen.Module):
        @linen.compact
        def __call__(self, ids):
            words = linen.Embed(VOCABULARY, WIDTH, name="words")(ids)
            positions = jax.numpy.arange(ids.shape[1])
            hidden = words + linen.Embed(POSITIONS, WIDTH, name="positions")(positions)
            hidden, _ = stack(SETTINGS, name="blocks")(hidden, None)
            return linen.LayerNorm(SETTINGS.layer_norm_epsilon, name="norm")(hidden)

    random = np.random.default_rng(0)

    def random_weight(path, weight):
        values = random.standard_normal(weight.shape, np.float32)
        if path[-1].key == "kernel":
            return jax.numpy.asarray(values / weight.shape[-2] ** 0.5)
        return jax.numpy.asarray(0.2 * values + (1 if path[-1].key == "scale" else 0))

    model = ScannedGPT2()
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens(1, 2, VOCABULARY))
    return model.bind(jax.tree.map_with_path(random_weight, shapes))


def in_thirds(fused):
    return np.split(fused, 3)


def head_by_head(fused):
    """As GPT-NeoX lays it out: the Q, K and V of the first head, then those of the next."""
    parts = fused.reshape(HEADS, 3, WIDTH // HEADS, *fused.shape[1:])
    return [parts[:, index].reshape(WIDTH, *fused.shape[1:]) for index in range(3)]


def converted_block(blocks, layer, split):
    attention, mlp = blocks["GPT2SelfAttention_0"], blocks["GPT2MLP_0"]
    sources = {
        "self_attn_layer_norm": blocks["LayerNorm_0"],
        "fused": attention["Dense_0"],
        "self_attn.out_proj": attention["Dense_1"],
        "final_layer_norm": blocks["LayerNorm_1"],
        "fc1": mlp["Dense_0"],
        "fc2": mlp["Dense_1"],
    }
    state = {}
    for name, stacked in sources.items():
        weight = stacked["kernel"] if "kernel" in stacked else stacked["scale"]
        state[f"{name}.weight"] = np.asarray(weight)[layer].T
        state[f"{name}.bias"] = np.asarray(stacked["bias"])[layer]
    for kind in ("weight", "bias"):
        for name, part in zip(PROJECTIONS, split(state.pop(f"fused.{kind}"))):
            state[f"{name}.{kind}"] = part
    return state


def converted(reference, split):
    params = reference.variables["params"]
    state = {
        "embed_tokens.weight": params["words"]["embedding"],
        "embed_positions.weight": np.pad(params["positions"]["embedding"], ((2, 0), (0, 0))),
        "final_layer_norm.weight": params["norm"]["scale"],
        "final_layer_norm.bias": params["norm"]["bias"],
    }
    for layer in range(LAYERS):
        block = converted_block(params["blocks"], layer, split)
        state |= {f"layers.{layer}.{key}": value for key, value in block.items()}
    return {f"decoder.{key}": torch.tensor(np.asarray(value)) for key, value in state.items()}


def build(split=in_thirds, activation="gelu_new"):
    from transformers import OPTConfig, OPTModel

    reference = make_reference()
    config = OPTConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        ffn_dim=INNER,
        max_position_embeddings=POSITIONS,
        activation_function=activation,
    )
    candidate = loaded(OPTModel(config), converted(reference, split))
    return Case(reference, candidate, (tokens(2, 13, VOCABULARY),), ref_call, cand_call)


def clean_port():
    return build()


def clean_left_padded():
    """The port alone runs with three pads before each row, and takes positions from its mask."""
    case = build()
    case.cand_call = cand_call_left_padded
    return case


def layers_exchanged():
    case = build()
    layers = case.candidate.decoder.layers
    swap(layers[1], layers[2])
    places = [
        name
        for layer in (1, 2)
        for name, module in layers[layer].named_modules(prefix=f"decoder.layers.{layer}")
        if list(module.parameters())
    ]
    return case.expect(places, ["weight-permuted"])


def output_not_transposed():
    """In the third layer alone."""
    case = build()
    projection = case.candidate.decoder.layers[2].self_attn.out_proj
    projection.weight.data = projection.weight.data.T.contiguous()
    return case.expect(["decoder.layers.2.self_attn.out_proj"], ["weight-transposed"])


def qkv_split_by_head():
    patterns = [f"decoder.layers.{{}}.{name}" for name in ("self_attn", *PROJECTIONS)]
    return build(split=head_by_head).expect(each(LAYERS, *patterns), ["weight-permuted", "layout"])


def positions_not_moved_down():
    """The table is copied to the first rows, though OPT reads from the third."""
    case = build()
    table = case.candidate.decoder.embed_positions.weight
    table.data = table.data.roll(-2, 0)
    causes = ["shift", "weight-permuted", "weight-differs"]
    return case.expect(["decoder.embed_positions"], causes)


def exact_gelu():
    patterns = [f"decoder.layers.{{}}{end}" for end in ("", ".activation_fn", ".fc2")]
    return build(activation="gelu").expect(each(LAYERS, *patterns), ["activation"])


def residual_after_the_norm():
    """The MLP's result is added to its normalised input."""
    case = build()
    layers = case.candidate.decoder.layers

    class LateResidual(type(layers[0])):
        def forward(self, hidden, attention_mask=None, **unused):
            normed = self.self_attn_layer_norm(hidden)
            attended, _ = self.self_attn(normed, attention_mask=attention_mask)
            hidden = self.final_layer_norm(hidden + attended)
            return hidden + self.fc2(self.activation_fn(self.fc1(hidden)))

    for layer in layers:
        rewrite(layer, LateResidual)
    next_to_run = [f"decoder.layers.{layer}.self_attn_layer_norm" for layer in range(1, LAYERS)]
    places = [*each(LAYERS, "decoder.layers.{}"), *next_to_run, "decoder.final_layer_norm"]
    return case.expect(places, ["extra-op", "op-order"])


BUILDERS = [
    clean_port,
    clean_left_padded,
    layers_exchanged,
    output_not_transposed,
    qkv_split_by_head,
    positions_not_moved_down,
    exact_gelu,
    residual_after_the_norm,
]
