"""Cuts a transformers config down to a few small layers, by the usual names of its fields."""

from __future__ import annotations

import copy
from typing import Any

import transformers

WIDTH, HEADS, VOCABULARY, EXPERTS = 64, 4, 128, 4
IMAGE = 32


def at_most(size: int, names: str) -> dict[str, int]:
    return dict.fromkeys(names.split(), size)


FIELDS = {
    **at_most(
        WIDTH,
        "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim embedding_dim lru_width "
        "word_embed_proj_dim projection_dim output_hidden_size true_hidden_size mamba_d_ssm "
        "attention_hidden_size pooler_hidden_size input_embedding_size output_embedding_size "
        "pooler_output_size intra_bottleneck_size cross_attention_hidden_size decoder_hidden_size",
    ),
    **at_most(
        96,
        "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim dff "
        "ffn_hidden_size d_inner mlp_dim intermediate_size_mlp dense_intermediate_size dim_ff "
        "feed_forward_size prefix_dense_intermediate_size decoder_intermediate_size",
    ),
    **at_most(
        48,
        "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size "
        "shared_intermediate_size moe_shared_expert_intermediate_size expert_intermediate_size",
    ),
    **at_most(
        HEADS,
        "num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads "
        "decoder_attention_heads encoder_num_attention_heads decoder_num_attention_heads "
        "linear_num_value_heads num_encoder_attention_heads num_decoder_attention_heads "
        "index_n_heads swa_num_attention_heads num_conv_pos_embedding_groups",
    ),
    **at_most(
        WIDTH // HEADS,
        "head_dim d_kv d_head kv_channels v_head_dim linear_key_head_dim dim_head qk_head_dim "
        "linear_value_head_dim attention_head_dim attention_head_size global_head_dim q_lora_rank "
        "index_head_dim kv_lora_rank swa_head_dim hidden_size_per_layer_input "
        "num_conv_pos_embeddings",
    ),
    **at_most(
        8,
        "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size "
        "chunk_size mamba_chunk_size time_step_rank mamba_dt_rank patch_size",
    ),
    **at_most(EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **at_most(2, "num_experts_per_tok moe_topk moe_k num_experts_per_token top_k_experts"),
    **at_most(2, "linear_num_key_heads zero_expert_num"),
    **at_most(1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace"),
    **at_most(1, "num_dense_layers"),
    **at_most(0, "num_kv_shared_layers num_nextn_predict_layers"),
    **at_most(VOCABULARY, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size"),
    **at_most(VOCABULARY, "vocab_size_per_layer_input encoder_vocab_size"),
    **at_most(512, "max_position_embeddings n_positions max_seq_len"),
    **at_most(IMAGE, "image_size"),
    "sliding_window": 6,  # shorter than the inputs, so that it takes effect
}
DEPTHS = (  # noqa: SIM905
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers"
).split()
KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "swa_num_key_value_heads")


def shrunk(config: Any, **overrides: Any) -> Any:
    """A new config of the same class. Fields that it derives from others are derived again."""
    old = fields_of(config)
    changed = {key: value for key, value in shrunk_fields(old).items() if value != old[key]}
    return type(config)(**copy.deepcopy(changed | overrides))


def fields_of(config: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(config).items() if not key.startswith("_")}


def shrunk_fields(old: dict[str, Any]) -> dict[str, Any]:
    new = {key: _shrunk_field(key, value) for key, value in old.items()}
    _cut_heads(new, old)
    for key in DEPTHS:
        if isinstance(old.get(key), int):
            _cut_depth(new, old, key)
    return new


def _shrunk_field(key: str, value: Any) -> Any:
    if isinstance(value, transformers.PreTrainedConfig):
        return shrunk(value).to_dict()
    if type(value) is int:
        return _shrunk_number(key, value)
    if isinstance(value, list | tuple) and value and all(type(size) is int for size in value):
        return _shrunk_sizes(key, value)
    return value


def _shrunk_number(key: str, value: int) -> int:
    if key in FIELDS:
        return min(value, FIELDS[key])
    if key.endswith(("token_id", "token_index")) or key in ("padding_idx", "pad_index"):
        return value if value < VOCABULARY else 1
    return value


def _shrunk_sizes(key: str, sizes: Any) -> Any:
    """Of a field that has a number for each stage."""
    if key in ("depths", "num_block_repeats", "block_sizes"):
        first, *rest = sizes
        return [min(first, 2), *(min(depth, 1) for depth in rest)]
    if key in ("hidden_sizes", "conv_dim"):
        return [max(16, min(64, width // 8 // 16 * 16)) for width in sizes]
    return sizes


def _cut_heads(new: dict[str, Any], old: dict[str, Any]) -> None:
    """Sizes that were equal stay equal, and grouped heads stay grouped."""
    if "head_dim" in old and old["head_dim"] is None:
        new["head_dim"] = WIDTH // HEADS
    if "qk_rope_head_dim" in old and old.get("head_dim") == old["qk_rope_head_dim"]:
        new["head_dim"] = new["qk_rope_head_dim"]
    for key in KEY_HEADS:
        if isinstance(old.get(key), int):
            is_grouped = old[key] != old.get("num_attention_heads")
            new[key] = min(old[key], HEADS // 2) if is_grouped else HEADS


def _cut_depth(new: dict[str, Any], old: dict[str, Any], key: str) -> None:
    """Two layers, or one of each kind where the config lists the kind of each."""
    depth = old[key]
    lists = [k for k, v in old.items() if isinstance(v, list | tuple) and len(v) == depth > 4]
    kinds = [tuple(str(old[k][index]) for k in lists) for index in range(depth)]
    kept = sorted({*range(min(2, depth)), *map(kinds.index, kinds)})[:4]
    new[key] = len(kept)
    new.update({k: [old[k][index] for index in kept] for k in lists})
