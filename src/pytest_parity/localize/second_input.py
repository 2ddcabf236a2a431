"""The same comparison on other inputs, on which a repair must hold as well."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from .. import backends
from ..core.masks import visible
from ..core.matches import Link, Match
from ..core.tensors import Tensor, kind_of
from ..core.trees import map_leaves
from ..sides.inputs import Inputs
from .comparison import Comparison
from .trials import Trials

# Floats are moved by about this share of themselves.
SPREAD = 0.25


def on_other_inputs(
    found: Comparison, trials: Trials
) -> tuple[Comparison, Trials, dict[Match, Match]] | None:
    """With each match's own. None if there are no other inputs on which the same tensors match."""
    inputs = _varied(trials.candidate.inputs)
    if inputs is None or not trials.patched or trials.candidate.arithmetic.routed:
        return None
    reference, trace = trials.reference.given(inputs) or (None, None)
    outline = (
        [(a.tap, a.shape) for a in each.activations] for each in (trace, found.trace) if each
    )
    if reference is None or trace is None or next(outline) != next(outline):
        return None
    activations = trace.activations

    def moved(links: tuple[Link, ...]) -> tuple[Link, ...]:
        return tuple(Link(activations[link.activation.index], link.alignment) for link in links)

    matches = {}
    for match in found.errors:
        wrong = match.wrong_input
        wrong = wrong and (activations[wrong[0].index], activations[wrong[1].index])
        links, plain = moved(match.links), moved(match.plain)
        matches[match] = replace(match, links=links, plain=plain, wrong_input=wrong)
    other = copy.copy(trials)
    other.reference, other.trace, other.candidate = reference, trace, trials.candidate.given(inputs)
    errors = {matches[match]: each for match, each in found.errors.items()}
    return replace(found, trace=trace, errors=errors, actual={}, verdicts={}), other, matches


def _varied(inputs: Inputs) -> Inputs | None:
    """Masks, lengths, positions and padding stay as they are."""
    random = np.random.default_rng(0)
    made: dict[int, Any] = {}

    def vary(path: str, value: Any) -> Any:
        adapter = backends.of_tensor(value)
        if adapter is None or id(value) in made:
            return made.get(id(value), value)
        tensor = adapter.export(value)
        values = tensor.values().copy()
        if kind_of(tensor.dtype) == "float" and values.ndim > 1 and visible(values) is None:
            values *= 1 + SPREAD * random.uniform(-1, 1, values.shape)
        elif kind_of(tensor.dtype) == "integer" and values.ndim > 1 and (np.diff(values) < 0).any():
            # Ids that come once, away from the ends, are no special tokens. They change places.
            ids, counts = np.unique(values, return_counts=True)
            inner = values[..., 1:-1]
            free = np.isin(inner, ids[counts == 1])
            inner[free] = np.roll(inner[free], 1)
        if not np.array_equal(values, tensor.values()):
            made[id(value)] = adapter.adopt(Tensor.of(values, tensor.dtype), value)
        return made.get(id(value), value)

    args, kwargs = map_leaves(vary, (inputs.args, inputs.kwargs))
    return Inputs(args, kwargs) if made else None
