"""A few steps of decoding, for a pair whose libraries say how each keeps its cache."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import backends
from ..backends import conventions
from ..backends.conventions import Routes
from ..core.settings import lengths_named
from ..inputs.shipped import ShippedModel
from ..inputs.variations import FIRST_PLAIN_ID
from ..results import Check
from ..verdict.gaps import Gap, GapKind
from .compare import Criteria
from .decode import decode
from .pair import Pair

STEPS, PROMPT = 6, 8
# Decoding is made to cross the end of a window up to this long.
MAX_WINDOW = 512


def decoded(pair: Pair, criteria: Criteria) -> Check | Gap | None:
    """None for models that do not decode, and a gap if the reference cannot be made to."""
    faces, inputs, takes = [s.interface for s in pair.sides], pair.first.inputs, pair.first.routes
    roles = {slot.role: takes[0][slot.name][0] for slot in faces[0].slots if slot.name in takes[0]}
    name = roles.get("target") or roles.get("tokens")
    given = {route[0] for gives in pair.gives for route in (gives or {}).values()}
    can = any(face.decodes for face in faces) and all(
        face.decodes or not face.task for face in faces
    )
    if not (name and can and "logits" in given):
        return None
    others = {key: each for key, each in inputs.items() if key != name and "target" in roles}
    pads = [face.ids["pad"] for face in faces if "pad" in face.ids]

    def stepper(side: ShippedModel, routes: Routes) -> Any:
        function, model, state = side.function(conventions.step), side.model, dict[str, Any]()

        def step(tokens: Any) -> Any:
            # A model may choose the padding's id, which only some libraries hide.
            ids = backends.export(tokens).values().copy()
            ids[:, 1:][np.isin(ids[:, 1:], pads)] = FIRST_PLAIN_ID
            return function(model, {**others, name: ids}, routes, name, state)

        return step

    tokens = backends.export(inputs[name]).values()
    length = 1 if "target" in roles else _prompt_length(faces)
    prompt = tokens[:, np.arange(length) % max(tokens.shape[1] - 1, 1)]
    reference, candidate = map(stepper, pair.sides, takes)
    check = decode(reference, candidate, prompt, STEPS, criteria)
    if failure := next((f for f in check.findings if "reference" in f._raised), None):
        return Gap(GapKind.DECODING, facts=(failure.message,))
    return check


def _prompt_length(faces: list[conventions.Interface]) -> int:
    named = (each for face in faces for each in lengths_named(face.settings, ()))
    windows = [each.value for each in named if each.window and each.value <= MAX_WINDOW]
    limits = [face.longest - STEPS - 2 for face in faces if face.longest]
    return max(1, min([max(PROMPT, min(windows, default=0) - STEPS // 2), *limits]))
