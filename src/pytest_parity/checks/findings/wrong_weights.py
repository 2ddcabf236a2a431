"""The findings for weights that other values have mended."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...agreement.mending import Change, Changes, Mending
from ...agreement.units import Holdings, Unit
from ...core.tensors import Array, Tensor
from ...diagnose.accounts import never_loaded, other_arrangement
from ...diagnose.counterparts import equal
from ...diagnose.layout import order_in_words
from ...localize.search import SearchResult
from ...phrases import listed
from ...results import Finding
from ...verdict.causes import Cause
from ...weights.repairs import account, where
from .sources import source_of

# So many of a weight's values are enough to know it by.
PROBES = 8
NOT_ALL = "with that, the next values agree, but not yet the outputs"


def wrong_weights(
    mending: Mending, placed: Sequence[Finding], result: SearchResult
) -> tuple[Finding, ...]:
    """One for each layer. What the search has measured at a layer, in `placed`, is kept."""
    ref, cand = result.by_value.ref_weights, result.by_value.cand_weights
    by_layer: dict[str, list[Unit]] = {}
    for unit in mending.changes:
        by_layer.setdefault(cand.layer_of[unit.name], []).append(unit)
    measured = {finding.candidate: finding for finding in reversed(placed)}

    findings = []
    for layer, (first, *others) in by_layer.items():
        change = mending.changes[first]
        sources = _holders(ref, change.right) if change.fill.is_own else list(change.fill.sources)
        cause, message = _account(first, change, mending.changes, ref, cand)
        if others:
            message += f"; so is {listed([str(unit) for unit in others])}"
        finding = replace(
            measured.get(layer, Finding(None, layer)),
            reference=ref.layer_of[sources[0].name] if sources else None,
            source=source_of(layer, cand.model),
            cause=cause,
            confirmed=mending.is_whole,
            message=message,
            details=() if mending.is_whole else (NOT_ALL,),
            lines=(),
            fix=_fix(first, change, sources, ref),
        )
        findings.append(finding)
    return tuple(findings)


def _account(
    unit: Unit, change: Change, changes: Changes, ref: Holdings, cand: Holdings
) -> tuple[Cause, str]:
    held, right = cand.values(unit), change.right
    differs: Cause = "buffer-differs" if cand.by_name[unit.name].buffer else "weight-differs"
    if message := never_loaded(str(unit), held):
        return differs, message
    if rearranged := other_arrangement(right, held):
        return rearranged.cause, f"{unit}: {rearranged.message}"
    probes = _probes(held)
    for other, its_change in changes.items():
        if other != unit and np.isin(probes, its_change.right).all():
            return "weight-permuted", f"{unit} has the values that belong in {other}"
    if holders := _holders(ref, held):
        if change.fill.is_own or holders[0] in change.fill.sources:
            return "weight-permuted", f"{unit} has the wrong rows of the reference's {holders[0]}"
        return differs, f"{unit} has the values of another weight, the reference's {holders[0]}"
    simple = account(Tensor.of(right), Tensor.of(held), equal)
    how = simple[1] if simple else where(right != held, held)
    return differs, f"{unit} is not the reference's: {how}"


def _probes(values: Array) -> Array:
    return np.asarray(values.flat[np.linspace(0, values.size - 1, PROBES).astype(int)])


def _holders(side: Holdings, values: Array) -> list[Unit]:
    """The first weight of a side that has these values, in any layout or among others."""
    probes = _probes(values)
    for weight in side.model.weights:
        if weight.size >= values.size:
            whole = side.values(Unit(weight.name))
            if all((whole == probe).any() for probe in probes):
                return [Unit(weight.name)]
    return []


def _fix(unit: Unit, change: Change, sources: list[Unit], ref: Holdings) -> str:
    if not sources:
        return f"reorder the rows of {unit} when converting"
    names = listed([str(source) for source in sources])
    if len(sources) > 1:
        return f"fill {unit} from the reference's {names}, joined"
    source = ref.values(sources[0])
    how = _how_taken(source, change.right)
    return f"fill {unit} from the reference's {names}{how}"


def _how_taken(source: Array, right: Array) -> str:
    if source.size > right.size:
        return _which_part(source, right)
    if np.array_equal(source.reshape(-1), right.reshape(-1)):
        return "" if source.shape == right.shape else f", reshaped to {right.shape}"
    for order in itertools.permutations(range(source.ndim)):
        if np.array_equal(source.transpose(order).reshape(-1), right.reshape(-1)):
            return ", transposed" if source.ndim == 2 else f", with its axes in the order {order}"
    return _which_part(source, right)


def _which_part(source: Array, right: Array) -> str:
    """The rows or the columns of a matrix, in the order in which they are needed."""
    if source.ndim > 2 or right.ndim != source.ndim:
        return ", in part" if source.size > right.size else ", in another order"
    source, right = np.atleast_2d(source.T).T, np.atleast_2d(right.T).T
    for noun, lines in (("rows", source), ("columns", source.T)):
        places = {line.tobytes(): place for place, line in enumerate(lines)}
        for taken in (right, right.T):
            order = [places.get(line.astype(lines.dtype).tobytes()) for line in taken]
            if None not in order:
                return f": its {noun} {order_in_words(np.array(order)).removeprefix('the order ')}"
    return ", in part"
