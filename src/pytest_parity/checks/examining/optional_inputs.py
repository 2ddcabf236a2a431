"""One more search, with the optional inputs that both sides take and the first input left out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ... import backends
from ...core.tensors import Array
from ...errors import UsageError
from ...phrases import listed
from ...results import Check
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from .examination import Examination, begin
from .further_run import FurtherRun
from .pair import Pair

# Each optional input that can be made, with the input whose rows and positions it describes.
_DESCRIBES = {
    "position_ids": "input_ids",
    "decoder_attention_mask": "decoder_input_ids",
    "encoder_attention_mask": "encoder_hidden_states",
}
_SHORTEST = 3


def with_optional_inputs(examination: Examination) -> Examination:
    optional = _optional_inputs(examination.pair)
    if not optional:
        return examination
    wider = _given_also(optional, examination.pair)
    if examination.pair.has_one_program:  # which then treats them alike
        if wider:
            _run_of(wider, examination, optional).keep()
        return examination
    examination = replace(examination, also_made=tuple(optional))
    check = _compared(wider, examination, optional) if wider else None
    # A side that refuses them does not differ, since we may have made them in the wrong form.
    if check is None or any(finding._raised for finding in check.findings):
        return examination.with_gaps(*(Gap(GapKind.UNTRIED, name) for name in optional))
    if check.differs:
        return examination.with_check(check)
    return examination.with_note(f"also tried: {listed(list(optional))}")


def _given_also(optional: dict[str, Array], pair: Pair) -> Pair | None:
    try:
        return pair.given_also(optional)
    except UsageError:
        return None


def _run_of(wider: Pair, examination: Examination, optional: dict[str, Array]) -> FurtherRun:
    label = "optional inputs", optional
    return FurtherRun(examination, label, wider.sides, examination.request.criteria)


def _compared(wider: Pair, examination: Examination, optional: dict[str, Array]) -> Check | None:
    run = _run_of(wider, examination, optional)
    check = run.judged("bisect", lambda: begin(wider, examination.request).search)
    if check is None:
        return None
    # A search has these notes already, and a verdict on kept outputs does not.
    notes = tuple(dict.fromkeys([*wider.notes, *check.notes]))
    return replace(check, notes=notes, inputs=wider.first.inputs)


def _optional_inputs(pair: Pair) -> dict[str, Array]:
    given = pair.first.inputs
    made = {}
    for name, described in _DESCRIBES.items():
        is_left_out = all(model.has_input(name) for model in pair.models) and name not in given
        shape = _shape_of(given.get(described))
        if is_left_out and len(shape) >= 2 and shape[1] >= _SHORTEST:
            made[name] = _positions(*shape[:2]) if name == "position_ids" else _mask(*shape[:2])
    if "attention_mask" not in given:  # transformers would take them for texts packed into a row
        made.pop("position_ids", None)
    return made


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
