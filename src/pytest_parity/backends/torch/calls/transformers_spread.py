"""A transformers decoder on tokens that stand far apart, with a cache of zeros between them."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ....core.tensors import Array
from ...spread_text import SpreadText, mask_of, stretches
from .transformers_inputs import setting, text_config


def spread_text(model: Any) -> SpreadText | None:
    parameters = set(inspect.signature(model.forward).parameters)
    cache = next((name for name in ("cache", "past_key_values") if name in parameters), None)
    if cache is None or not {"input_ids", "attention_mask"} <= parameters:
        return None
    # FlashAttention drops the padding first, so its window would count the tokens alone.
    if "flash" in str(text_config(model.config)._attn_implementation):
        return None
    return _Decoder(model, parameters, cache)


class _Decoder(SpreadText):
    def __init__(self, model: Any, parameters: set[str], cache_parameter: str) -> None:
        self._model, self._parameters, self._cache_parameter = model, parameters, cache_parameter

    @property
    def bytes_per_position(self) -> int:
        """Only one layer at a time holds the zeros, repeated for each of its heads."""
        keys_and_values = 2 * int(setting("hidden_size", text_config(self._model.config)) or 0)
        return keys_and_values * int(torch.finfo(self._model.dtype).bits) // 8

    def logits(self, tokens: Array, positions: Array) -> Any:
        cache, logits = _cache_with_holes(self._model.config), []
        for stretch in stretches(positions):
            so_far = positions[: stretch.stop]
            cache.start, cache.positions = int(positions[stretch.start]), so_far.tolist()
            arrays = {
                "input_ids": tokens[None, stretch],
                "attention_mask": mask_of(so_far),
                "position_ids": positions[None, stretch],
                "cache_position": positions[stretch],
            }
            given = {
                name: torch.tensor(array, device=self._model.device)
                for name, array in arrays.items()
                if name in self._parameters
            }
            given[self._cache_parameter] = cache
            output = self._model(**given, use_cache=True, return_dict=True)
            logits.append(output["logits" if "logits" in output else "last_hidden_state"])
            if not cache.held:
                raise NotImplementedError("the model keeps no keys and values in its cache")
        return torch.cat(logits, dim=1)


def _cache_with_holes(config: Any) -> Any:
    from transformers import DynamicCache

    class CacheWithHoles(DynamicCache):  # type: ignore[misc]
        """It keeps the real tokens alone, and never trims: the model's own mask has the window."""

        start = 0  # the position of this call's first token
        positions: list[int]  # of all the tokens, with this call's
        held: dict[int, tuple[Any, Any]]  # their keys and values, by layer

        def update(self, keys: Any, values: Any, layer_idx: int, *_: Any, **__: Any) -> Any:
            if layer_idx in self.held:
                earlier_keys, earlier_values = self.held[layer_idx]
                keys = torch.cat([earlier_keys, keys], dim=-2)
                values = torch.cat([earlier_values, values], dim=-2)
            self.held[layer_idx] = keys, values
            return _among_zeros(keys, self.positions), _among_zeros(values, self.positions)

        def get_seq_length(self, *_: Any, **__: Any) -> int:
            return self.start

        def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
            return self.positions[-1] + 1, 0

    # From the config, later releases make room for the state of any recurrent layers.
    takes_config = "config" in inspect.signature(DynamicCache.__init__).parameters
    cache = CacheWithHoles(config=config) if takes_config else CacheWithHoles()
    cache.held = {}
    return cache


def _among_zeros(states: Any, positions: list[int]) -> Any:
    spread = states.new_zeros(*states.shape[:-2], positions[-1] + 1, states.shape[-1])
    spread[..., positions, :] = states
    return spread
