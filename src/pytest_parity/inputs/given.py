"""Given numbers in the kind that the models take. A file may write an id as 5.0, or 1.0 as 1."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..backends.conventions import Slot
from ..core.tensors import Array, kind_of
from ..errors import UsageError
from .slots import matched, slot_for

_OTHER_KIND = {"float": "int64", "integer": "float32"}
_NAME_OF_IDS = re.compile(r"(.*_)?(ids|tokens)")


def in_right_kinds(inputs: Mapping[str, Any], sides: Sequence[Sequence[Slot]]) -> dict[str, Any]:
    """A framework's own tensors stay as they are, since their dtype was chosen in code."""
    arrays = {name: value for name, value in inputs.items() if _is_numbers(value)}
    takers = [_takers(arrays, slots) for slots in sides]
    converted = dict(inputs)
    for name, array in arrays.items():
        slots = [by_name[name] for by_name in takers if name in by_name]
        converted[name] = _in_kind(name, array, slots)
    return converted


def _is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iuf"


def _takers(arrays: Mapping[str, Array], slots: Sequence[Slot]) -> dict[str, Slot]:
    """The slot of one side that takes each array: as it is, or else in the other kind."""
    as_given = [slot_for(name, array.dtype.name, array.shape) for name, array in arrays.items()]
    takers = matched(as_given, slots)
    in_other_kind = [
        slot_for(name, _OTHER_KIND[kind_of(array.dtype.name)], array.shape)
        for name, array in arrays.items()
        if name not in takers
    ]
    free = [slot for slot in slots if slot not in takers.values()]
    return {**takers, **matched(in_other_kind, free)}


def _in_kind(name: str, array: Array, takers: list[Slot]) -> Array:
    # With no shape, a slot's dtype is only a default. With fewer axes than the array it describes
    # another use, as where a mask of ones and zeros may also be four axes of floats.
    declared = [slot for slot in takers if slot.shape and array.ndim <= len(slot.shape)]
    names = [name, *(slot.name for slot in takers)]
    if any(map(_NAME_OF_IDS.fullmatch, names)):
        return _as_ids(name, array, declared)
    if array.dtype.kind == "f":
        # Floats that are not whole may be meant so, as a timestep of 0.5 or a soft mask is.
        return _integers_if_whole(array) if _kinds(declared) == {"integer"} else array
    takes_floats = _kinds(declared) == {"float"} and all(_may_fit(array, slot) for slot in declared)
    return array.astype(np.float32) if takes_floats else array


def _as_ids(name: str, array: Array, declared: list[Slot]) -> Array:
    """A graph may take its ids as floats. It is given them so, whichever kind they have here."""
    if array.dtype.kind != "f":
        return array
    if "integer" in _kinds(declared):
        _require_ids(name, array)
        return array.astype(np.int64)
    return array if declared else _integers_if_whole(array)


def _kinds(slots: list[Slot]) -> set[str]:
    return {kind_of(slot.dtype) for slot in slots}


def _integers_if_whole(array: Array) -> Array:
    return array.astype(np.int64) if _is_whole(array).all() else array


def _may_fit(array: Array, slot: Slot) -> bool:
    """A module's features are a guess from its first layer, which another width shows wrong."""
    return slot.role != "features" or all(size in array.shape for size in slot.shape if size)


def _is_whole(array: Array) -> Array:
    """Past the digits of its dtype, a float is no longer the integer that was written."""
    largest = 2.0 ** min(np.finfo(array.dtype).nmant + 1, 53)
    return np.asarray((array == np.round(array)) & (np.abs(array) < largest))


def _require_ids(name: str, array: Array) -> None:
    not_whole = array[~_is_whole(array)]
    if not_whole.size:
        raise UsageError(
            f"the input {name!r} holds {not_whole[0]}, but the models take ids there; write them "
            "as integers"
        )
