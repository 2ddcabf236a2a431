"""A decoder's graph on tokens that stand far apart, with a cache of zeros between them."""

from __future__ import annotations

import math
from typing import Any, Callable, Dict, Mapping, Sequence

import numpy as np

from ...core.tensors import Array
from ..conventions import Slot
from ..spread_text import SpreadText, mask_of, stretches

# Given the inputs, the cache and the number of tokens in that, it gives the graph's outputs.
RunGraph = Callable[[Dict[str, Any], Dict[str, Any], int], Any]


def spread_text(
    slots: Sequence[Slot], filled_by: Mapping[str, str], run: RunGraph
) -> SpreadText | None:
    """`filled_by` has each input of the cache, with the output that fills it."""
    names = {slot.role: slot.name for slot in slots}
    cache = [slot for slot in slots if slot.name in filled_by]
    if not (cache and all(filled_by.values()) and "tokens" in names and "mask" in names):
        return None
    if any(slot.shape[1:].count(None) != 1 for slot in cache):  # so its axis of tokens is unknown
        return None
    return _Decoder(names["tokens"], names["mask"], cache, filled_by, run)


class _Decoder(SpreadText):
    def __init__(
        self, tokens: str, mask: str, cache: list[Slot], filled_by: Mapping[str, str], run: RunGraph
    ) -> None:
        self._tokens, self._mask, self._cache = tokens, mask, cache
        self._filled_by, self._run = filled_by, run

    @property
    def bytes_per_position(self) -> int:
        """A graph returns the cache of all its layers at once."""
        return sum(
            math.prod(_shape(slot, 1)) * np.dtype(slot.dtype).itemsize for slot in self._cache
        )

    def logits(self, tokens: Array, positions: Array) -> Any:
        held: dict[str, Array] = {}  # the keys and values of the real tokens alone
        logits = []
        for stretch in stretches(positions):
            start, so_far = int(positions[stretch.start]), positions[: stretch.stop]
            cache = _among_zeros(self._cache, held, positions[: stretch.start], start)
            inputs = {self._tokens: tokens[None, stretch], self._mask: mask_of(so_far)}
            outputs = self._run(inputs, cache, start)
            logits.append(outputs.get("logits", outputs[0]))
            for slot in self._cache:
                present = outputs[self._filled_by[slot.name]]
                held[slot.name] = np.take(present, so_far, _axis_of_tokens(slot))
            del outputs, present  # before the next call makes as much again
        return np.concatenate(logits, axis=1)


def _among_zeros(
    slots: list[Slot], held: dict[str, Array], positions: Array, length: int
) -> dict[str, Array]:
    if not length:
        return {}
    cache = {slot.name: np.zeros(_shape(slot, length), slot.dtype) for slot in slots}
    if held:
        for slot in slots:
            axis = _axis_of_tokens(slot)
            np.moveaxis(cache[slot.name], axis, 0)[positions] = np.moveaxis(
                held[slot.name], axis, 0
            )
    return cache


def _axis_of_tokens(slot: Slot) -> int:
    return slot.shape.index(None, 1)


def _shape(slot: Slot, length: int) -> list[int]:
    rows, *others = slot.shape
    return [rows or 1, *(size or length for size in others)]
