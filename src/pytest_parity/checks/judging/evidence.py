"""What a reader of the HTML report needs to trust a check: what was run, on what, and what not."""

from __future__ import annotations

import zlib
from dataclasses import replace
from typing import Any

from ... import backends
from ...backends import conventions
from ...backends.protocol import Model
from ...core.heat import WANTED
from ...core.tensors import kind_of
from ...core.trees import leaves
from ...results import Check
from ...sides.inputs import Inputs
from ...sides.proxy import own_function
from ...sides.recordings.scopes import Unavailable, off_the_record
from ...sides.side import Side
from ...sides.specs import spec_of
from ...verdict.kinds import GapKind

# More integers than this, and all floats, are given by a checksum.
MAX_LISTED = 64
# These were judged, or are no part of the models.
_OF_THE_REPORT = (GapKind.HARMLESS_SETTING, GapKind.JUDGED_BY_RUNS, GapKind.UNUSED_WEIGHTS)


def with_evidence(check: Check, reference: Side, candidate: Side) -> Check:
    if not WANTED.get():
        return check
    inputs = reference.inputs if check.inputs is None else Inputs.of(check.inputs)
    given = leaves({**{f"input {n}": each for n, each in enumerate(inputs.args)}, **inputs.kwargs})
    unjudged = [gap.message for gap in check._unjudged if gap.kind not in _OF_THE_REPORT]
    facts = [
        *((side.label.capitalize(), _side(side)) for side in (reference, candidate)),
        *(("Inputs", f"{name}: {_value(value)}") for name, value in given.items()),
        *(("Not judged", each) for each in dict.fromkeys([*unjudged, check._missed_inside])),
    ]
    return replace(check, evidence=tuple(fact for fact in facts if fact[1]))


def _side(side: Side) -> str:
    name = getattr(side.function, "__qualname__", type(side.function).__name__)
    return "; ".join(map(_model, side.models)) or f"the function {name}"


def _model(model: Model) -> str:
    name = spec_of(model.native)
    try:
        with off_the_record():
            versions = own_function(conventions.versions, model.native)(model.native)
    except Unavailable:
        return f"{name or 'a model'}, through its recording"
    kind = " in ".join(filter(None, (model.layers()[0].type, model.precision())))
    described = f"{kind}, on {', '.join(versions)}"
    return f"{name}, {described}" if name else described


def _value(value: Any) -> str:
    if not backends.is_tensor(value):
        return f"{value!r:.200}"
    tensor = backends.export(value)
    if kind_of(tensor.dtype) in ("integer", "boolean") and tensor.size <= MAX_LISTED:
        return f"{tensor.dtype} {tensor.data.tolist()}"
    return f"{tensor.dtype} {tensor.shape}, CRC-32 {zlib.crc32(tensor.data.tobytes()):08x}"
