"""A prompt to generate from, made of a pair's first input."""

from __future__ import annotations

from typing import Any

import numpy as np

from ... import backends
from ...core.tensors import Array
from .pair import Pair

ROWS, LENGTH, PADDING = 2, 8, 3
# `generate` makes these itself.
_MADE_IN_GENERATING = ("position_ids", "decoder_attention_mask", "labels")


def prompt_of(pair: Pair, steps: int, may_pad: bool) -> dict[str, Any]:
    """By the names that both sides share. It depends on the reference alone."""
    interface, by_role = pair.models[0].interface, pair.inputs_by_role
    inputs = dict(pair.first.inputs)
    for name in (by_role.get("target", ""), *_MADE_IN_GENERATING):
        inputs.pop(name, None)
    if "target" in by_role or "tokens" not in by_role:  # all of it is an encoder's
        return inputs

    room = interface.longest - steps - 2 if interface.longest else LENGTH
    tokens, mask = by_role["tokens"], by_role.get("mask")
    pads = {tokens: interface.ids.get("pad", 0)}
    by_token = _like_the_tokens(inputs, tokens)
    # With a picture, no token or row may be left out.
    length = max(1, min(LENGTH, room)) if len(by_token) == len(inputs) else None
    real = by_token[mask] if mask in by_token else np.ones_like(by_token[tokens])
    columns = _kept_columns(real, length, may_pad and mask in by_token)
    for name, values in by_token.items():
        inputs[name] = _padded_on_the_left(values, columns, pads.get(name, 0))
    return inputs


def _kept_columns(real: Array, length: int | None, may_pad: bool) -> list[Array]:
    columns = [np.flatnonzero(row) for row in real]
    if length:
        columns = _shortened(columns, length, may_pad)
    shortest = None if may_pad else min(map(len, columns))
    return [row[:shortest] for row in columns]


def _like_the_tokens(inputs: dict[str, Any], tokens: str) -> dict[str, Array]:
    """The inputs that have a value for each token."""
    tensors = {name: backends.export(v) for name, v in inputs.items() if backends.is_tensor(v)}
    shape = tensors[tokens].shape
    return {name: tensor.values() for name, tensor in tensors.items() if tensor.shape == shape}


def _shortened(columns: list[Array], length: int, may_pad: bool) -> list[Array]:
    first, *others = columns[:ROWS]
    first = first[:length]
    length_of_others = max(1, len(first) - PADDING) if may_pad else length
    return [first, *(row[:length_of_others] for row in others)]


def _padded_on_the_left(values: Array, columns: list[Array], pad: int) -> Array:
    width = max(map(len, columns))
    padded = np.full((len(columns), width), pad, values.dtype)
    for row, kept in enumerate(columns):
        padded[row, width - len(kept) :] = values[row, kept]
    return padded
