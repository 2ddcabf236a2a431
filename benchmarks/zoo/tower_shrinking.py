"""Cuts down the config of a model with a tower, whose parts must still fit each other."""

from __future__ import annotations

import copy
import importlib
import inspect
from functools import reduce
from typing import Any

import transformers

from benchmarks.zoo.shrinking import (
    HEADS,
    IMAGE,
    VOCABULARY,
    WIDTH,
    at_most,
    fields_of,
    shrunk_fields,
)
from benchmarks.zoo.tower_overrides import MISSING, OVERRIDES

FIELDS = {
    **at_most(
        WIDTH,
        "out_hidden_size output_dim text_hidden_size encoder_hidden_size image_text_hidden_size "
        "projector_hidden_size projection_hidden_size projector_input_dim projector_output_dim "
        "audio_hidden_size adapter_in_dim adapter_out_dim project_dim output_channels "
        "prediction_head_size mit_hidden_size fpn_hidden_size image_token_embed_dim "
        "output_proj_dims mm_embed_dim audio_embed_dim num_embeddings codebook_size codebook_dim "
        "projection_size moe_hidden_size projection_hidden_dim vision_hidden_size ple_embed_dim "
        "adapter_input_size shared_experts_intermediate_size merged_hidden_size "
        "subpatch_hidden_size ext_pw_out_channel depthwise_separable_out_channel "
        "post_conv_in_channels post_conv_mid_channels post_conv_out_channels max_img_size "
        "max_image_size backbone_hidden_size",
    ),
    **at_most(
        96,
        "alignment_intermediate_size projection_intermediate_dim projection_intermediate_size "
        "mit_intermediate_size share_expert_dim",
    ),
    **at_most(32, "base_channels latent_channels nemo_conv_channels"),
    **at_most(VOCABULARY, "unpadded_vocab_size"),
    **at_most(
        16,
        "max_source_positions num_position_embeddings num_patches downsample_hidden_size "
        "mel_vocab_size linear_head_dim mamba_head_dim hc_lowrank indexer_head_dim "
        "embedding_rank resampler_head_dim num_queries",
    ),
    **at_most(8, "latent_query_num resampler_n_latents num_query_tokens mamba_num_heads"),
    **at_most(
        HEADS,
        "conf_num_attention_heads mit_num_attention_heads prompt_num_attention_heads "
        "resampler_n_heads linear_num_heads indexer_n_heads mm_tokens_per_image "
        "num_sliding_attention_heads",
    ),
    **at_most(
        2,
        "depth layers num_blocks conf_num_hidden_layers num_global_layers resampler_depth "
        "num_spatial_layers num_temporal_layers num_auxiliary_layers num_filters "
        "num_timestamp_prediction_layers",
    ),
    **at_most(200, "n_window_infer"),
    **at_most(1, "num_res_blocks"),
    **at_most(IMAGE, "resolution pretrain_image_size crop_size"),
    **at_most(256, "ngram_vocab_size_base max_num_patches position_embedding_size"),
}
# In place of a field's default, whatever that is.
VALUES = {
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [1],
    "global_attn_indexes": [1],
    "image_grid_pinpoints": [[IMAGE, 2 * IMAGE], [2 * IMAGE, IMAGE]],
    "insert_layer_id": 0,
    "channel_multiplier": [1, 1, 1],
    "downsample_channels": [32, WIDTH],
}


def shrunk_with_towers(name: str) -> Any:
    """The default config, changed in place: it may give its parts other defaults than their own."""
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(MISSING.get(name, {})))
    _cut(config, {})
    for path, value in OVERRIDES.get(name, {}).items():
        *parts, field = path.split(".")
        vars(reduce(getattr, parts, config))[field] = copy.deepcopy(value)
    return config


def _cut(config: Any, tokens: dict[int, int]) -> None:
    old = {}
    for key, value in fields_of(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            _cut(value, tokens)
        else:
            old[key] = value
    new = shrunk_fields(old)
    for key, value in old.items():
        if key.endswith(("_id", "token_index", "token_ids")) and key != "insert_layer_id":
            new[key] = _renumbered(value, tokens)
        elif key in FIELDS and type(value) is int:
            new[key] = min(value, FIELDS[key])
        elif key in VALUES and value is not None:
            new[key] = VALUES[key]
    vars(config).update(new)
    if _has_sections(config):
        _share_out_frequencies(config)


def _has_sections(config: Any) -> bool:
    """Whether its text is rotated by time, height and width. The code may have the default."""
    if "rope_theta" not in (getattr(config, "rope_parameters", None) or {}):
        return False
    code = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    return hasattr(config, "vocab_size") and "mrope_section" in inspect.getsource(code)


def _share_out_frequencies(config: Any) -> None:
    rope = config.rope_parameters
    rotated = vars(config).get("qk_rope_head_dim") or WIDTH // HEADS
    frequencies = int(rotated * rope.get("partial_rotary_factor", 1)) // 2
    third = max(frequencies // 3, 1)
    rope["mrope_section"] = [third, third, frequencies - 2 * third]


def _renumbered(ids: Any, tokens: dict[int, int]) -> Any:
    """From the end of the small vocabulary. Tokens that differed still do, in every part."""
    if isinstance(ids, list | tuple):
        return [_renumbered(token, tokens) for token in ids]
    if type(ids) is not int or ids < VOCABULARY // 2:
        return ids
    return tokens.setdefault(ids, VOCABULARY - 1 - len(tokens))
