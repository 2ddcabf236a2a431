"""Tries confirmed repairs again on other inputs, on which they must hold as well."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from .. import backends
from ..core.masks import visible
from ..core.matches import Link, Match, wholly_patched
from ..core.tensors import Array, Tensor, kind_of
from ..core.trace import Trace
from ..core.trees import map_leaves
from ..diagnose.engine import Diagnosis, holds_again
from ..sides.inputs import Inputs
from .blame import Blame
from .comparison import Comparison
from .faults import ReferenceOperations, fault_at
from .segments import segments
from .trials import Trials

logger = logging.getLogger(__name__)

# Floats are moved by about this share of themselves.
SPREAD = 0.25


@dataclass(frozen=True)
class _SecondInput:
    """A search, carried over to other inputs. Its errors and its noise are still the first's."""

    comparison: Comparison
    trials: Trials
    matches: dict[Match, Match]  # by the same match on the first input


def repairs_that_fail(
    blamed: list[Blame],
    diagnoses: Mapping[Match, Diagnosis],
    comparison: Comparison,
    trials: Trials,
) -> list[Blame]:
    """Those whose fault shows on a second input too, and needs another repair there."""
    second = _on_other_inputs(comparison, trials)
    if second is None:
        return []
    wanted = [second.matches[blame.match] for blame in blamed]
    recorded = segments(second.comparison, second.trials, wanted)
    ref_operations = ReferenceOperations(second.comparison, second.trials, wanted)

    def holds(blame: Blame, judged_by: Comparison) -> bool:
        match = second.matches[blame.match]
        moved = Blame(replace(blame.verdict, match=match))
        fault = fault_at(moved, judged_by, second.trials, recorded[match], ref_operations)
        if fault is None or fault.program is None:
            return True  # the fault does not show here, so nothing speaks against the repair
        return holds_again(diagnoses[blame.match], fault)

    # The first input's noise is tried first, as it costs no run. It may be small by luck.
    remeasured = cache(lambda: _with_its_own_noise(second, wanted))
    failed = []
    for blame in blamed:
        if not holds(blame, second.comparison) and not holds(blame, remeasured()):
            logger.debug("the repair of %s does not hold on a second input", blame.match.tap)
            failed.append(blame)
    return failed


def _with_its_own_noise(second: _SecondInput, matches: list[Match]) -> Comparison:
    """At these matches, the noise becomes the larger of that on either input."""
    comparison = second.comparison
    indices = {link.activation.index for match in matches for link in match.links}
    patched = set(wholly_patched(comparison.errors, comparison.calls))
    measured = dict(comparison.noise.measured)
    for index, noise in second.trials.reference.noise(indices, patched, comparison.masks).items():
        measured[index] = noise | measured.get(index, noise)
    return replace(comparison, noise=replace(comparison.noise, measured=measured))


def _on_other_inputs(comparison: Comparison, trials: Trials) -> _SecondInput | None:
    """None if there are no other inputs on which the same tensors match."""
    inputs = _varied(trials.candidate.inputs)
    if inputs is None or not trials.patched:
        return None
    if trials.candidate.arithmetic.routed:
        return None  # other tokens would choose other experts
    traced = trials.reference.given(inputs)
    if traced is None:
        return None
    reference, trace = traced
    if _outline(trace) != _outline(comparison.trace):
        return None

    second_trials = copy.copy(trials)
    second_trials.reference = reference
    second_trials.trace = trace
    second_trials.candidate = trials.candidate.given(inputs)
    matches = {match: _moved_to(trace, match) for match in comparison.errors}
    errors = {matches[match]: errors for match, errors in comparison.errors.items()}
    second_comparison = replace(comparison, trace=trace, errors=errors, actual={}, verdicts={})
    return _SecondInput(second_comparison, second_trials, matches)


def _outline(trace: Trace) -> list[object]:
    return [(activation.tap, activation.shape) for activation in trace.activations]


def _moved_to(trace: Trace, match: Match) -> Match:
    """The same match, with the activations of another trace of the same outline."""

    def moved(links: tuple[Link, ...]) -> tuple[Link, ...]:
        return tuple(
            Link(trace.activations[link.activation.index], link.alignment) for link in links
        )

    wrong_input = None
    if match.wrong_input:
        given, wanted = match.wrong_input
        wrong_input = trace.activations[given.index], trace.activations[wanted.index]
    return replace(
        match, links=moved(match.links), plain=moved(match.plain), wrong_input=wrong_input
    )


def _varied(inputs: Inputs) -> Inputs | None:
    """None if no tensor among them can be varied."""
    random = np.random.default_rng(0)
    varied: dict[int, Any] = {}  # by id, so that a tensor that is given twice stays one tensor

    def vary(path: str, value: Any) -> Any:
        adapter = backends.of_tensor(value)
        if adapter is not None and id(value) not in varied:
            tensor = adapter.export(value)
            values = _other_values(tensor, random)
            if not np.array_equal(values, tensor.values()):
                varied[id(value)] = adapter.adopt(Tensor.of(values, tensor.dtype), value)
        return varied.get(id(value), value)

    args, kwargs = map_leaves(vary, (inputs.args, inputs.kwargs))
    return Inputs(args, kwargs) if varied else None


def _other_values(tensor: Tensor, random: np.random.Generator) -> Array:
    """Masks, lengths, positions and padding stay as they are."""
    values = tensor.values().copy()
    if values.ndim < 2:
        return values  # such as lengths
    kind = kind_of(tensor.dtype)
    if kind == "float" and visible(values) is None:
        values *= 1 + SPREAD * random.uniform(-1, 1, values.shape)
    elif kind == "integer" and (np.diff(values) < 0).any():  # positions only ever rise
        # Ids that come once, away from the ends, are no special tokens. They change places.
        ids, counts = np.unique(values, return_counts=True)
        inner = values[..., 1:-1]
        free = np.isin(inner, ids[counts == 1])
        inner[free] = np.roll(inner[free], 1)
    return values
