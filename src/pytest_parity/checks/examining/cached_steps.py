"""For a graph's cached steps: a harder batch for them, and the search for a fault in one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ... import backends
from ...backends import conventions
from ...core.tensors import Array
from ...inputs.prompts import as_numpy
from ...results import Check
from ...sides.inputs import Inputs
from ...sides.recordings.scopes import Unavailable, off_the_record
from ...sides.side import Side
from ..bisect import bisect
from ..compare import Criteria
from .pair import Pair

ROWS = 3


def uneven_batch(pair: Pair, padding_side: str | None) -> tuple[dict[str, Any], Array]:
    """The first input in more rows, with the second half padded. Also the row that each was."""
    given = as_numpy(pair.first.inputs)
    count = next(len(value) for value in given.values() if np.ndim(value) > 1)
    rows = np.arange(count) if _has_fixed_rows(pair) else np.arange(ROWS) % count
    inputs = {
        name: value[rows] if np.shape(value)[:1] == (count,) else value
        for name, value in given.items()
    }
    if route := pair.first.routes[0].get(pair.models[0].takes("mask") or ""):
        _hide_half(inputs[route[0]][len(rows) // 2 :], padding_side)
    return inputs, rows


def _has_fixed_rows(pair: Pair) -> bool:
    slots = [slot for model in pair.models for slot in model.interface.slots]
    return any(slot.required and slot.shape and slot.shape[0] for slot in slots)


def _hide_half(mask: Array, padding_side: str | None) -> None:
    from_the_padded_end = mask if padding_side == "left" else mask[:, ::-1]
    from_the_padded_end[:, : mask.shape[1] // 2] = 0
    from_the_padded_end[:, -1] = 1  # kernels disagree on a row that may attend to nothing


def placed_in_steps(
    check: Check, pair: Pair, inputs: Mapping[str, Any], name: str, prompt: int, criteria: Criteria
) -> Check:
    """A failed decoding with its faulty places, if a search of the steps up to it finds any.

    `inputs[name]` has all the tokens so far, and the first `prompt` of them are given at once.
    """
    try:
        with off_the_record():
            reference, candidate = (_stepping(pair, side, inputs, name, prompt) for side in (0, 1))
            inside = bisect(reference, candidate, criteria, None)
    except Unavailable:
        return check
    placed = tuple(finding for finding in inside.findings if finding.candidate)
    if not placed:
        return check
    return replace(check, findings=placed, places=inside.places)


def _stepping(pair: Pair, index: int, inputs: Mapping[str, Any], name: str, prompt: int) -> Side:
    """The side whose one run is all those steps, and whose output is the last one's logits."""
    model, takes = pair.models[index], pair.first.routes[index]
    step = model.function(conventions.step)

    def call(native: Any, /, **given: Any) -> Any:
        state: dict[str, Any] = {}
        tokens = backends.export(given[name]).values()
        for length in range(prompt, tokens.shape[1] + 1):
            logits = step(native, {**given, name: tokens[:, :length]}, takes, name, state)
        return logits

    side = Side.calling(model.label, model.model, call, Inputs.of(inputs))
    return side.set_up_like(pair.sides[index])
