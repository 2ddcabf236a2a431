"""Pairs with torch on both sides."""

import importlib.util
import sys

import numpy as np

from ._tools import (
    VOCAB,
    arrays,
    load,
    logits,
    normal,
    plain,
    random_torch,
    regroup,
    renamed,
    tokens,
)
from .pair import Pair, register

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
}
LITGPT_SIZES = {
    "padded_vocab_size": VOCAB,
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 4,
    "block_size": 32,
}


def _skip_init(*packages):
    """Make the packages' modules importable without running the packages' `__init__`."""
    for name in packages:
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


@register
def llama_torchtune_to_transformers():
    """RoPE's other row order in Q and K under grouped queries, and w1/w2/w3."""
    # These import the data and training stacks, which the model does not need.
    _skip_init("torchtune", "torchtune.models", "torchtune.models.llama2")
    from torchtune.models.llama2._component_builders import llama2
    from transformers import LlamaConfig, LlamaForCausalLM

    source = llama2(VOCAB, 2, 4, 2, embed_dim=32, max_seq_len=32, intermediate_dim=48)
    config = LlamaConfig(**SIZES, num_key_value_heads=2, intermediate_size=48, rms_norm_eps=1e-5)

    def by_hand(source, target):
        state = renamed(
            arrays(source),
            ("^(?!output)", "model."),
            ("^output", "lm_head"),
            ("tok_embeddings", "embed_tokens"),
            (r"\.attn\.", ".self_attn."),
            ("output_proj", "o_proj"),
            ("w1", "gate_proj"),
            ("w2", "down_proj"),
            ("w3", "up_proj"),
            ("sa_norm", "input_layernorm"),
            ("mlp_norm", "post_attention_layernorm"),
            ("scale$", "weight"),
        )
        for name, x in state.items():
            if "q_proj" in name or "k_proj" in name:
                state[name] = regroup(x, len(x) // 8, 4, 2)
        load(target, state)

    source, target = random_torch(source), random_torch(LlamaForCausalLM(config))
    return Pair(source, target, tokens(2, 12), tokens(3, 17), plain, logits, by_hand)


@register
def neox_transformers_to_litgpt():
    """A fused QKV grouped by head becomes one in three blocks; two norms read one input."""
    from litgpt import GPT, Config
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
    source = GPTNeoXForCausalLM(GPTNeoXConfig(**SIZES, intermediate_size=64, rope_parameters=rope))
    target = GPT(Config(**LITGPT_SIZES, intermediate_size=64, rotary_percentage=0.5))

    def by_hand(source, target):
        state = renamed(
            arrays(source),
            ("gpt_neox", "transformer"),
            ("embed_in", "wte"),
            ("embed_out", "lm_head"),
            ("layers", "h"),
            ("input_layernorm", "norm_1"),
            ("post_attention_layernorm", "norm_2"),
            ("final_layer_norm", "ln_f"),
            ("attention.query_key_value", "attn.qkv"),
            ("attention.dense", "attn.proj"),
            ("dense_h_to_4h", "fc"),
            ("dense_4h_to_h", "proj"),
        )
        load(target, {k: regroup(x, 4, 3) if "qkv" in k else x for k, x in state.items()})

    source, target = random_torch(source), random_torch(target)
    return Pair(source, target, tokens(2, 12), tokens(3, 17), logits, plain, by_hand)


@register
def mixtral_litgpt_to_transformers():
    """Experts are stacked with gate and up fused, and a QKV of unequal parts is split."""
    from litgpt import GPT, Config
    from transformers import MixtralConfig, MixtralForCausalLM

    source = GPT(
        Config(
            **LITGPT_SIZES,
            n_query_groups=2,
            intermediate_size=48,
            rotary_percentage=1.0,
            parallel_residual=False,
            bias=False,
            norm_class_name="RMSNorm",
            mlp_class_name="LLaMAMoE",
            n_expert=4,
            n_expert_per_token=2,
            rope_base=1_000_000,
        )
    )
    config = MixtralConfig(
        **SIZES, num_key_value_heads=2, intermediate_size=48, num_local_experts=4
    )

    def by_hand(source, target):
        state = renamed(
            arrays(source),
            ("transformer", "model"),
            ("wte", "embed_tokens"),
            (r"\.h\.", ".layers."),
            ("norm_1", "input_layernorm"),
            ("norm_2", "post_attention_layernorm"),
            ("ln_f", "norm"),
            ("attn.proj", "self_attn.o_proj"),
        )
        for layer in ("model.layers.0", "model.layers.1"):
            for name, x in zip("qkv", np.split(state.pop(f"{layer}.attn.qkv.weight"), [32, 48])):
                state[f"{layer}.self_attn.{name}_proj.weight"] = x
            gate, up, down = (
                np.stack([state.pop(f"{layer}.mlp.experts.{i}.{name}.weight") for i in range(4)])
                for name in ("fc_1", "fc_2", "proj")
            )
            state[f"{layer}.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
            state[f"{layer}.mlp.experts.down_proj"] = down
        load(target, state)

    source, target = random_torch(source), random_torch(MixtralForCausalLM(config))
    return Pair(source, target, tokens(2, 12), tokens(3, 17), plain, logits, by_hand)


@register
def gemma_transformers_to_x_transformers():
    """1+w norms, a tied table split with a scale folded in, up before gate, RoPE's row order."""
    from transformers import GemmaConfig, GemmaForCausalLM
    from x_transformers import Decoder, TransformerWrapper

    # x-transformers rotates at least 32 channels, and its RMSNorm has no epsilon to speak of.
    config = GemmaConfig(
        **SIZES, num_key_value_heads=4, head_dim=32, intermediate_size=64, rms_norm_eps=1e-12
    )
    config.hidden_act = "gelu"  # the constructor would swap this for the tanh approximation
    layers = Decoder(
        dim=32,
        depth=2,
        heads=4,
        attn_dim_head=32,
        rotary_pos_emb=True,
        rotary_emb_dim=32,
        use_rmsnorm=True,
        norm_add_unit_offset=False,
        ff_glu=True,
        ff_mult=2,
        ff_no_bias=True,
    )
    target = TransformerWrapper(
        num_tokens=VOCAB, max_seq_len=32, attn_layers=layers, use_abs_pos_emb=False
    )

    def by_hand(source, target):
        old = renamed(arrays(source), (r"^model\.|\.weight$", ""))
        frequencies = "attn_layers.rotary_pos_emb.inv_freq"  # a constant, but in the state dict
        state = {
            "token_emb.emb.weight": old["embed_tokens"] * 32**0.5,
            "to_logits.weight": old["embed_tokens"],
            frequencies: arrays(target)[frequencies],
            "attn_layers.final_norm.g": 1 + old["norm"],
        }
        for i in range(2):
            layer = renamed(old, (rf"^layers\.{i}\.(self_attn\.|mlp\.)?", ""))
            attention, mlp = f"attn_layers.layers.{2 * i}", f"attn_layers.layers.{2 * i + 1}"
            state |= {
                f"{attention}.0.0.g": 1 + layer["input_layernorm"],
                f"{attention}.1.to_q.weight": regroup(layer["q_proj"], 4, 2, 16),
                f"{attention}.1.to_k.weight": regroup(layer["k_proj"], 4, 2, 16),
                f"{attention}.1.to_v.weight": layer["v_proj"],
                f"{attention}.1.to_out.weight": layer["o_proj"],
                f"{mlp}.0.0.g": 1 + layer["post_attention_layernorm"],
                f"{mlp}.1.ff.0.proj.weight": np.vstack([layer["up_proj"], layer["gate_proj"]]),
                f"{mlp}.1.ff.0.proj.bias": np.zeros(128),  # `ff_no_bias` leaves this one in
                f"{mlp}.1.ff.2.weight": layer["down_proj"],
            }
        load(target, state)

    source, target = random_torch(GemmaForCausalLM(config)), random_torch(target)
    return Pair(source, target, tokens(2, 12), tokens(3, 17), logits, plain, by_hand)


@register
def vit_vit_pytorch_to_transformers():
    """A linear patch embedding becomes a convolution; bare tokens and positions; a fused QKV."""
    from transformers import ViTConfig, ViTForImageClassification
    from vit_pytorch import ViT

    sizes = {"image_size": 16, "patch_size": 4}
    source = ViT(**sizes, num_classes=10, dim=32, depth=2, heads=4, dim_head=8, mlp_dim=64)
    config = ViTConfig(
        **sizes,
        num_labels=10,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=64,
        qkv_bias=False,
        layer_norm_eps=1e-5,
    )

    def by_hand(source, target):
        state = renamed(
            arrays(source),
            ("pos_embedding", "vit.embeddings.position_embeddings"),
            ("cls_token", "vit.embeddings.cls_token"),
            ("to_patch_embedding.1", "vit.embeddings.patch_embeddings.projection"),
            ("transformer", "vit"),
            ("0.norm", "layernorm_before"),
            ("1.norm", "layernorm_after"),
            ("0.fn.to_out.0", "attention.o_proj"),
            ("1.fn.net.0", "mlp.fc1"),
            ("1.fn.net.3", "mlp.fc2"),
            ("mlp_head.0", "vit.layernorm"),
            ("mlp_head.1", "classifier"),
        )
        patches = "vit.embeddings.patch_embeddings.projection.weight"
        state[patches] = state[patches].reshape(32, 4, 4, 3).transpose(0, 3, 1, 2)
        for layer in ("vit.layers.0", "vit.layers.1"):
            for name, x in zip("qkv", np.split(state.pop(f"{layer}.0.fn.to_qkv.weight"), 3)):
                state[f"{layer}.attention.{name}_proj.weight"] = x
        load(target, state)

    def classify(model, images):
        return model(images).logits

    source, target = random_torch(source), random_torch(ViTForImageClassification(config))
    inputs = normal(2, 3, 16, 16), normal(3, 3, 16, 16)
    return Pair(source, target, *inputs, plain, classify, by_hand)
