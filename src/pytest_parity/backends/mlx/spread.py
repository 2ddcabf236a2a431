"""An mlx-lm model on tokens that stand far apart, with a cache that knows their positions."""

from __future__ import annotations

from typing import Any

import mlx.core as mx

from ...core.tensors import Array
from ..spread_text import SpreadText, stretches

# By class: the caches of keys and values, and those of a recurrent layer, which has no positions.
_OF_ATTENTION, _RECURRENT = ("KVCache", "RotatingKVCache"), ("ArraysCache", "MambaCache")


def spread_text(model: Any) -> SpreadText | None:
    kinds = {type(cache).__name__ for cache in _own_caches(model)}
    if kinds.isdisjoint(_OF_ATTENTION) or not kinds <= {*_OF_ATTENTION, *_RECURRENT}:
        return None
    return _Decoder(model)


def _own_caches(model: Any) -> list[Any]:
    from mlx_lm.models.cache import make_prompt_cache

    return list(make_prompt_cache(model))


class _Decoder(SpreadText):
    def __init__(self, model: Any) -> None:
        self._model = model

    def logits(self, tokens: Array, positions: Array) -> Any:
        caches = [
            _CacheWithHoles(cache) if type(cache).__name__ in _OF_ATTENTION else cache
            for cache in _own_caches(self._model)
        ]
        logits = []
        for stretch in stretches(positions):
            for cache in caches:
                if isinstance(cache, _CacheWithHoles):
                    cache.offset = int(positions[stretch.start])
                    cache.positions = positions[: stretch.stop]
            logits.append(self._model(mx.array(tokens[None, stretch]), cache=caches))
        return mx.concatenate(logits, axis=1)


class _CacheWithHoles:
    """A model asks its cache for the offset of its rope, and for the mask of its window."""

    offset = 0  # the position of this call's first token
    positions: Array  # of all the tokens, with this call's

    def __init__(self, replaced: Any) -> None:
        self._room = getattr(replaced, "max_size", None)  # a rotating cache is a window too
        self.keys: Any = None
        self.values: Any = None

    def update_and_fetch(self, keys: Any, values: Any) -> tuple[Any, Any]:
        self.offset += keys.shape[2]
        if self.keys is not None:
            keys = mx.concatenate([self.keys, keys], axis=2)
            values = mx.concatenate([self.values, values], axis=2)
        self.keys, self.values = keys, values
        return keys, values

    def make_mask(self, tokens: int, window_size: int | None = None, **_: Any) -> Any:
        distances = self.positions[-tokens:, None] - self.positions
        visible = distances >= 0
        for window in filter(None, (window_size, self._room)):
            visible &= distances < window
        return mx.array(visible.tolist())
