"""One more search, with the optional inputs that both sides take and the first input left out."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import backends
from ..core.tensors import Array
from .pair import Pair

# Each optional input that can be made, with the input whose rows and positions it describes.
_DESCRIBES = {
    "position_ids": "input_ids",
    "decoder_attention_mask": "decoder_input_ids",
    "encoder_attention_mask": "encoder_hidden_states",
}
_SHORTEST = 3


def optional_inputs(pair: Pair) -> dict[str, Array]:
    """Empty where both sides have one program, which then treats them alike."""
    given = pair.first.inputs
    made = {}
    for name, described in _DESCRIBES.items():
        is_left_out = all(side.has_input(name) for side in pair.sides) and name not in given
        shape = _shape_of(given.get(described))
        if is_left_out and len(shape) >= 2 and shape[1] >= _SHORTEST:
            made[name] = _positions(*shape[:2]) if name == "position_ids" else _mask(*shape[:2])
    if "attention_mask" not in given:  # transformers would take them for texts packed into a row
        made.pop("position_ids", None)
    return {} if not made or pair.has_one_program else made


def _shape_of(value: Any) -> tuple[int, ...]:
    return backends.export(value).shape if backends.is_tensor(value) else ()


def _positions(rows: int, length: int) -> Array:
    """They repeat, since a rotary model would not notice a mere shift."""
    return np.tile(np.arange(length) // 2, (rows, 1))


def _mask(rows: int, length: int) -> Array:
    """The first position stays, as kernels disagree on a row that may attend to nothing."""
    mask = np.ones((rows, length), np.int64)
    mask[0, 1 : (length + 1) // 2] = 0
    return mask
