"""Pairs with Flax on one side."""

import numpy as np
import torch

from ._tools import (
    VOCAB,
    arrays,
    batch_norm,
    hidden,
    load,
    logits,
    normal,
    plain,
    random_torch,
    random_tree,
    renamed,
    tokens,
)
from .pair import Pair, register


def _bound(module, *args, conv_gain=None, **kwargs):
    """A linen module bound to random variables."""
    import jax

    # One compilation is quicker than one for each operation.
    variables = jax.jit(lambda key: module.init(key, *args, **kwargs))(jax.random.key(0))
    return module.bind(random_tree(variables, conv_gain))


@register
def encoder_torch_to_linen_scan():
    """Layers are stacked for `nn.scan`, and a packed QKV becomes kernels with a head axis."""
    import jax.numpy as jnp
    from flax import linen as nn

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm(1e-5)(x))
            y = nn.relu(nn.Dense(64)(nn.LayerNorm(1e-5)(x)))
            return x + nn.Dense(32)(y), None

    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, x):
            stack = nn.scan(
                Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
            )
            return nn.LayerNorm(1e-5)(stack(name="blocks")(x, None)[0])

    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=True)
    source = torch.nn.TransformerEncoder(
        layer, 3, torch.nn.LayerNorm(32), enable_nested_tensor=False
    )

    def by_hand(source, target):
        old, params = arrays(source), target.variables["params"]

        def stacked(prefix):
            return [
                np.stack([old[f"layers.{i}.{prefix}{kind}"].T for i in range(3)])
                for kind in ("weight", "bias")
            ]

        def fill(node, weight, bias):
            for name, x in node.items():
                node[name] = jnp.reshape(bias if name == "bias" else weight, x.shape)

        blocks = params["blocks"]
        attention = blocks["MultiHeadDotProductAttention_0"]
        weights, biases = (np.split(x, 3, axis=-1) for x in stacked("self_attn.in_proj_"))
        for name, weight, bias in zip(("query", "key", "value"), weights, biases):
            fill(attention[name], weight, bias)
        fill(attention["out"], *stacked("self_attn.out_proj."))
        for i in range(2):
            fill(blocks[f"LayerNorm_{i}"], *stacked(f"norm{i + 1}."))
            fill(blocks[f"Dense_{i}"], *stacked(f"linear{i + 1}."))
        fill(params["LayerNorm_0"], old["norm.weight"], old["norm.bias"])

    inputs = normal(2, 12, 32), normal(3, 17, 32)
    return Pair(random_torch(source), _bound(Encoder(), inputs[0]), *inputs, plain, plain, by_hand)


@register
def resnet_flaxmodels_to_transformers():
    """Kernels in another layout, batch statistics kept apart, shortcuts in another order."""
    from flax import linen as nn
    from flaxmodels.resnet.resnet import Bottleneck
    from transformers import ResNetConfig
    from transformers.models.resnet.modeling_resnet import ResNetEncoder

    # flaxmodels' whole networks have fixed widths, so this is two stages of its blocks.
    class Stages(nn.Module):
        @nn.compact
        def __call__(self, x):
            for i, width in enumerate((8, 8, 16, 16)):
                x = Bottleneck(width, downsample=i % 2 == 0, stride=i > 0)(x, {}, train=False)
            return x

    target = ResNetEncoder(ResNetConfig(embedding_size=8, hidden_sizes=[32, 64], depths=[2, 2]))

    def by_hand(source, target):
        state = {}
        for i in range(4):
            params = source.variables["params"][f"Bottleneck_{i}"]
            statistics = source.variables["batch_stats"][f"Bottleneck_{i}"]
            for j, part in zip(
                range(len(statistics)), ("layer.0", "layer.1", "layer.2", "shortcut")
            ):
                name = f"stages.{i // 2}.layers.{i % 2}.{part}"
                kernel = params[f"Conv_{j}"]["kernel"]
                norm = {**params[f"BatchNorm_{j}"], **statistics[f"BatchNorm_{j}"]}
                values = [norm[key] for key in ("scale", "bias", "mean", "var")]
                state[f"{name}.convolution.weight"] = kernel.transpose(3, 2, 0, 1)
                state |= batch_norm(f"{name}.normalization", values)
        load(target, state)

    def channels_last(model, x):
        return hidden(model, x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    inputs = normal(2, 8, 8, 8), normal(3, 12, 12, 8)
    source, target = _bound(Stages(), inputs[0], conv_gain=1.2), random_torch(target, conv_gain=1.2)
    return Pair(source, target, *inputs, plain, channels_last, by_hand)


@register
def griffin_recurrentgemma_to_transformers():
    """Block-diagonal gates and a decay as bare parameters, a stacked gate and up, a 1-D kernel."""
    import jax.numpy as jnp
    from flax.traverse_util import flatten_dict
    from recurrentgemma import jax as griffin
    from transformers import RecurrentGemmaConfig, RecurrentGemmaForCausalLM

    kinds = griffin.TemporalBlockType
    # Both sides round the root of the width to bfloat16, so the width is a square.
    settings = griffin.GriffinConfig(
        vocab_size=VOCAB,
        width=64,
        mlp_expanded_width=96,
        num_heads=4,
        lru_width=64,
        block_types=(kinds.RECURRENT, kinds.RECURRENT, kinds.ATTENTION),
        embeddings_scale_by_sqrt_dim=True,
        attention_window_size=32,
        logits_soft_cap=30.0,
        scan_type=griffin.ScanType.LINEAR_NATIVE,
    )
    config = RecurrentGemmaConfig(
        vocab_size=VOCAB,
        hidden_size=64,
        intermediate_size=2 * 96,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=1,
        lru_width=64,
        attention_window_size=32,
    )

    def by_hand(source, target):
        flat = flatten_dict(source.variables["params"], sep=".")
        state = renamed(
            {name: x.T if name.endswith("kernel") else x for name, x in flat.items()},
            ("^", "model."),
            ("embedder.input_embedding", "embed_tokens.weight"),
            ("blocks", "layers"),
            ("(recurrent|attention)_block", "temporal_block"),
            ("proj_final", "o_proj"),
            ("proj_([qkv])", r"\1_proj"),
            ("ffw_down", "down_proj"),
            ("a_param", "recurrent_param"),
            ("a_gate", "recurrent_gate"),
            (r"_gate\.", "_gate_"),
            ("(?<=[._])(kernel|scale|w)$", "weight"),
            ("(?<=[._])b$", "bias"),
        )
        for name, x in list(state.items()):
            if name.endswith("conv_1d.weight"):
                state[name] = x.T[:, None]
            elif "ffw_up" in name:
                for part, half in zip(("gate_proj", "up_proj"), state.pop(name)):
                    state[name.replace("ffw_up", part)] = half.squeeze().T
        load(target, state | {"lm_head.weight": state["model.embed_tokens.weight"]})

    def positions(ids):
        return jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)

    def predict(model, ids):
        return model(ids, positions(ids), return_cache=False)[0]

    ids = jnp.asarray(tokens(2, 12))
    module = griffin.Griffin(settings, gradient_checkpointing=False, param_dtype=jnp.float32)
    source = _bound(module, ids, positions(ids), return_cache=False)
    target = random_torch(RecurrentGemmaForCausalLM(config))
    return Pair(source, target, tokens(2, 12), tokens(3, 17), predict, logits, by_hand)
