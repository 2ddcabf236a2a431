"""The option `layers=` of an `hf:` spec, which loads only the first blocks of a model."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ...errors import UsageError

_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers", "depth")


def keep_first(spec: str, config: Any, blocks: Any) -> dict[str, int]:
    """Cuts each stack of blocks, as both an encoder's and a decoder's. Returns their depths."""
    if type(blocks) is not int or blocks < 1:
        raise UsageError(f"{spec}: layers={blocks!r} is no count of blocks; give 1 or more")
    by_prefix = {"": config}
    for key, field in vars(config).items():
        if hasattr(field, "model_type"):
            by_prefix[f"{key}."] = field
    depths = {}
    for prefix, part in by_prefix.items():
        for name, depth in _cut(part, blocks).items():
            depths[prefix + name] = depth
    if not depths:
        raise UsageError(f"{spec} states no number of blocks, so it cannot be cut; check it whole")
    return depths


def _cut(config: Any, blocks: int) -> dict[str, int]:
    """One config, without those inside it. Returns the depths that it had."""
    stated = {name: getattr(config, name, None) for name in _DEPTHS}
    depths = {name: depth for name, depth in stated.items() if type(depth) is int}
    for name, value in list(vars(config).items()):
        # A list with a setting for each block, such as `layer_types`, is cut with them.
        if isinstance(value, list) and len(value) in depths.values() and "layer" in name:
            setattr(config, name, value[:blocks])
    for name, depth in depths.items():
        with suppress(AttributeError, NotImplementedError):  # it follows from another
            setattr(config, name, min(depth, blocks))
    return depths
