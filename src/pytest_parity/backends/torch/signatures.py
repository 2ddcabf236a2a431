"""The order of the arguments of the torch calls that causes edit. `_` is one that none does."""

from __future__ import annotations

from functools import lru_cache

_BY_NAMES = {
    "getitem item": "_ index",
    "cat stack": "tensors",
    "pad": "_ pad mode",
    "softmax log_softmax cumsum mean sum amax": "_ dim",
    "var std var_mean std_mean": "_ dim unbiased",
    "normalize": "_ _ dim",
    "dropout": "_ p training",
    "rms_norm": "_ _ _ eps",
    "layer_norm": "_ _ _ _ eps",
    "group_norm": "_ num_groups _ _ eps",
    "batch_norm": "_ _ _ _ _ training _ eps",
    "instance_norm": "_ _ _ _ _ _ _ eps",
    "lstm gru": "_ _ _ _ _ _ training _ batch_first",
    "interpolate": "_ size scale_factor mode align_corners recompute_scale_factor antialias",
    "grid_sample": "_ _ _ _ align_corners",
    "scaled_dot_product_attention": "query key value attn_mask dropout_p is_causal",
    "multi_head_attention_forward": "query key value embed_dim_to_check num_heads",
}
_BY_PART = {
    "conv": "_ _ _ stride padding dilation",
    "pool": "_ kernel_size stride padding _ count_include_pad",
}
_SIGNATURES = {name: text for names, text in _BY_NAMES.items() for name in names.split()}


@lru_cache(maxsize=None)
def signature_of(name: str) -> tuple[str, ...]:
    if name in _SIGNATURES:
        return tuple(_SIGNATURES[name].split())
    for part, arguments in _BY_PART.items():
        if part in name:
            return tuple(arguments.split())
    return ()
