"""The findings for weights that other values have mended."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...agreement.mending import Mending
from ...agreement.recipes import Change, Changes
from ...agreement.units import Holdings, Unit, in_any_layer
from ...core.layouts import squeezed
from ...core.tensors import Array, Tensor
from ...diagnose.accounts import never_loaded, other_arrangement
from ...diagnose.counterparts import equal
from ...diagnose.words import first_few
from ...localize.search import SearchResult
from ...phrases import count, listed
from ...results import Finding
from ...verdict.causes import Cause
from ...weights.repairs import account, where
from .sources import place_for, source_of

# The weights that a fix names. The others follow the same pattern.
MAX_NAMED = 3
MAX_SLICES = 6
NOT_ALL = "with that, the next values agree, but not yet the outputs"


def wrong_weights(
    mending: Mending, placed: Sequence[Finding], result: SearchResult
) -> tuple[Finding, ...]:
    """One for each layer. What the search has measured at a layer, in `placed`, is kept."""
    ref, cand = result.by_value.ref_weights, result.by_value.cand_weights
    by_layer: dict[str, list[Unit]] = {}
    changes = _with_slices_joined(mending.changes, cand)
    for unit in changes:
        by_layer.setdefault(place_for(cand.layer_of[unit.name], cand.model), []).append(unit)
    measured = {finding.candidate: finding for finding in reversed(placed)}

    findings, fills = [], []
    for layer, (first, *others) in by_layer.items():
        change = changes[first]
        sources = _sources(change, ref)
        cause, message = _account(first, change, sources, ref, cand)
        if others:
            message += f"; wrong too: {listed([str(unit) for unit in others])}"
        finding = replace(
            measured.get(layer, Finding(None, layer)),
            reference=ref.layer_of[sources[0].name] if sources else None,
            source=source_of(layer, cand.model),
            cause=cause,
            confirmed=mending.is_whole,
            message=message,
            details=() if mending.is_whole else (NOT_ALL,),
            lines=(),
        )
        findings.append(finding)
        fills.append(_fill_in_words(first, change, sources, ref, cand))
    return tuple(_with_fixes(findings, fills))


def _with_slices_joined(changes: Changes, cand: Holdings) -> Changes:
    """Slices that all come from one weight are no stack of layers, but a kernel's taps, say."""
    joined = {}
    for unit, change in changes.items():
        parts = {other: its for other, its in changes.items() if other.name == unit.name}
        sources = {source.name for its in parts.values() for source in its.fill.sources}
        is_from_a_stack = any(source.part is not None for source in change.fill.sources)
        if len(parts) == 1 or len(sources) > 1 or is_from_a_stack:
            joined[unit] = change
            continue
        whole = cand.values(Unit(unit.name)).copy()
        for part, its in parts.items():
            whole[part.part] = its.right
        joined[Unit(unit.name)] = Change(whole, change.fill)
    return joined


def _with_fixes(findings: list[Finding], fills: list[str]) -> Iterator[Finding]:
    """The findings of one mistake share their fix. Weights in each other's places are one."""
    kinds = [in_any_layer(finding.candidate or "") for finding in findings]
    mistakes = [
        finding.cause if finding.cause == "weight-permuted" else kind
        for finding, kind in zip(findings, kinds)
    ]
    for finding, mistake in zip(findings, mistakes):
        alike = [index for index, its_mistake in enumerate(mistakes) if its_mistake == mistake]
        first_of_each = {kinds[index]: index for index in reversed(alike)}
        named = [fills[index] for index in sorted(first_of_each.values())[:MAX_NAMED]]
        fix = "fill " + "; ".join(named)
        if len(alike) > len(named):
            fix += f"; and so on in {count(len(alike) - len(named), 'more layer')}"
        yield replace(finding, fix=fix)


def _sources(change: Change, ref: Holdings) -> list[Unit]:
    """The reference's weights that the right values come from."""
    if change.fill.is_own:
        holder = ref.holder_of(change.right)
        return [holder] if holder else []
    offered = change.fill.sources
    # A recipe may lay several weights side by side, and take the rows of only some.
    taken = [unit for unit in offered if _gives_rows(ref.values(unit), change.right)]
    sources = taken or list(offered)
    stack = sources[0].name
    is_a_whole_stack = sources[0].part is not None and sources == ref.slices(stack)
    return [Unit(stack)] if is_a_whole_stack else sources


def _gives_rows(source: Array, right: Array) -> bool:
    """A row or a column at least, since single values are shared by chance."""
    return int(np.isin(right, source).sum()) >= min(squeezed(right.shape))


def _account(
    unit: Unit, change: Change, sources: list[Unit], ref: Holdings, cand: Holdings
) -> tuple[Cause, str]:
    held, right = cand.values(unit), change.right
    differs: Cause = "buffer-differs" if cand.by_name[unit.name].buffer else "weight-differs"
    if message := never_loaded(str(unit), held):
        return differs, message
    if rearranged := other_arrangement(right, held):
        return rearranged.cause, f"{unit}: {rearranged.message}"
    if simple := account(Tensor.of(right), Tensor.of(held), equal):
        cause, how = simple
        return cause if cause == "precision" else differs, f"{unit}: {how}"
    has_now = ref.holder_of(held)
    if has_now in sources:
        return "weight-permuted", f"{unit} has the wrong rows of the reference's {has_now}"
    if has_now:
        message = f"{unit} has the values of another weight, the reference's {has_now}"
        is_an_exchange = cand.holder_of(right, but=unit) is not None
        return "weight-permuted" if is_an_exchange else differs, message
    if change.fill.is_own:
        return "weight-permuted", f"{unit} has rows that belong in the layers beside it"
    return differs, f"{unit} is not the reference's: {where(right != held, held)}"


def _fill_in_words(
    unit: Unit, change: Change, sources: list[Unit], ref: Holdings, cand: Holdings
) -> str:
    if not sources:  # the reference keeps its parts apart, so it is told by what it holds now
        now = listed([str(source) for source in change.fill.sources])
        is_alone = change.fill.sources == (unit,)
        how = _which_part(cand.values(unit), change.right) if is_alone else ", regrouped"
        return f"{unit} from the present {now}{how}"
    names = listed([str(source) for source in sources])
    if len(sources) == 1:
        how = _how_taken(ref.values(sources[0]), change.right)
    else:
        how = ", summed" if ref.size(sources[0]) == change.right.size else ", joined"
    return f"{unit} from the reference's {names}{how}"


def _how_taken(source: Array, right: Array) -> str:
    if source.size > right.size:
        return _which_part(source, right)
    if np.array_equal(source.reshape(-1), right.reshape(-1)):
        return "" if source.shape == right.shape else f", reshaped to {right.shape}"
    # With an axis of length 1, several orders give the values, and one the shape too.
    orders = itertools.permutations(range(source.ndim))
    for order in sorted(orders, key=lambda order: source.transpose(order).shape != right.shape):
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
                return f", {noun} {_as_slices(np.array(order))}"
    return ", in part"


def _as_slices(order: Array) -> str:
    """As "0:16, 48:64"."""
    runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    words = [f"{run[0]}:{run[-1] + 1}" if len(run) > 1 else str(run[0]) for run in runs]
    return first_few(words, MAX_SLICES)
