"""Sets aside differences that are no fault, since the two tensors need not be equal at all.

That what follows agrees is evidence only if it could have disagreed. So a difference is also
tried with its signs scrambled, which no fold or invariance undoes. If that passes as well, the
difference is merely scaled down, as by a layer scale of 1e-6, and stays a fault.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from ...core.masks import visible
from ...core.matches import Match, largest
from ...core.names import pattern
from ...core.taps import END, Tap
from ...core.tensors import Array, Tensor
from ...core.thresholds import FACTOR, HARMED, NOT_ROUNDING, SENTINEL, UNFELT, ceiling
from ..comparison import Comparison, Rematch, Ruling
from ..trials import Patch, Trials

# So many faults in a row may belong together. Beyond this, the port is wrong throughout.
MAX_IN_A_ROW = 6
# Of the faults that are tried without their patch. Each takes a run.
MAX_KINDS = 3


def may_be_deliberate(match: Match, comparison: Comparison) -> bool:
    """Only a large error, or one in a module with other weights, can be a rewrite."""
    if match.tap.edge == END:
        return False
    if largest(comparison.errors[match]) > NOT_ROUNDING:
        return True
    layer = comparison.modules.cand.by_path[match.tap.module]
    return comparison.modules.weights_differ(layer, match.ref_module)


def scrambling(comparison: Comparison, matches: Collection[Match]) -> Patch:
    """These keep their own error, with random signs."""

    def patch(match: Match, cand: Array) -> Tensor | None:
        if match not in matches:
            return None
        right = match.patch(cand, comparison.masks)
        wrong = comparison.actual[match].get().reshape(cand.shape)
        flipped = np.random.default_rng(0).integers(0, 2, right.shape, np.bool_)
        with np.errstate(all="ignore"):
            mirrored = right - (wrong - right)
        return Tensor.of(np.where(flipped & np.isfinite(mirrored), mirrored, wrong))

    return patch


def in_any_call(match: Match) -> Tap:
    """Equal for one tensor in every turn of a loop."""
    return match.tap._replace(call=0)


def unfelt(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """A large difference inside is none, if the outputs agree far more closely.

    A scale that is folded into the queries makes one, and so does a key bias that is left out.
    """
    outputs = trials.outputs
    if not outputs.agree or outputs.error is None:
        return
    limit = max(ceiling(trials.digits.rough), UNFELT * outputs.error)
    large = [
        match
        for match, errors in comparison.errors.items()
        if match.tap.edge != END and largest(errors) > limit
    ]
    if not large:
        return
    if _is_felt_if_scrambled(large, comparison, trials) or _has_no_path(large, comparison, trials):
        # In a loop they may be paired with the wrong calls, and so would the next layer's be.
        is_in_a_loop = any(match.tap.call for match in large)
        farthest = limit if is_in_a_loop else math.inf
        yield Rematch("these differences do not reach the outputs", large, farthest=farthest)


def _is_felt_if_scrambled(large: list[Match], comparison: Comparison, trials: Trials) -> bool:
    outputs = comparison.outputs
    free = set(comparison.errors).difference(large)
    spec = trials.spec("with some differences scrambled")
    errors = trials.replay(
        comparison, spec, outputs, free=free, patch=scrambling(comparison, large)
    )
    if len(errors) < len(outputs):
        return True  # the candidate raised, or an output changed its shape
    felt = FACTOR * max(trials.outputs.error or 0, comparison.noise.floor)
    return any(largest(output_errors) > felt for output_errors in errors.values())


def _has_no_path(large: list[Match], comparison: Comparison, trials: Trials) -> bool:
    """Whether the outputs are the same to the bit without these differences, as in padding."""
    outputs = comparison.outputs
    free = set(comparison.errors).difference(large)
    spec = trials.spec("with those differences mended")
    mended = trials.replay(comparison, spec, outputs, free=free, patch=partial(_mended, comparison))
    spec = trials.spec("with those differences as they are")
    return mended == trials.replay(comparison, spec, outputs, free=comparison.errors)


def _mended(comparison: Comparison, match: Match, cand: Array) -> Tensor:
    """Patched only where it is off by more than rounding, since the rest would move the outputs."""
    right = match.patch(cand, comparison.masks)
    with np.errstate(all="ignore"):
        error = np.abs(cand - right)
    rounding = NOT_ROUNDING * error[np.isfinite(error)].max(initial=0)
    return Tensor.of(np.where(error <= rounding, cand, right))


def same_mask(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Two masks that hide the same positions with other fills, such as -1e9 and -1e30.

    If that does any harm, it will show later.
    """
    masks = [match for match in comparison.faults if _hides_the_same(match, comparison)]
    if masks:
        yield Rematch("these masks differ only in their fill", distinct=masks)


def _hides_the_same(match: Match, comparison: Comparison) -> bool:
    if match.tap.edge == END or match not in comparison.actual:
        return False
    link = match.links[0]
    ref, cand = link.ref(), comparison.actual[match].get()
    both_have_a_fill = max(ref.min(), cand.min()) <= -SENTINEL
    if not both_have_a_fill:
        return False
    ref_visible, cand_visible = visible(ref), visible(link.alignment.of_cand(cand))
    if ref_visible is None or cand_visible is None:
        return False
    return np.array_equal(ref_visible, cand_visible)


def harmful_patch(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """If the next fault shrinks when nothing before it is patched, those were no counterparts.

    That is so where two steps are out of turn, as when queries are rotated before their norm and
    not after it. The one fault is then the later place. It is also so where a tensor was cut to fit
    at the wrong offset, and then the later place is no fault either.
    """
    first_of_each_kind: dict[str, Match] = {}
    for fault in comparison.faults:
        first_of_each_kind.setdefault(pattern(str(in_any_call(fault))), fault)
    for first in list(first_of_each_kind.values())[:MAX_KINDS]:
        if distinct := _harmful_from(first, comparison, trials):
            yield Rematch("patching these harms the next place", distinct=distinct)
            return


def _harmful_from(first: Match, comparison: Comparison, trials: Trials) -> list[Match]:
    harmed = _may_be_harmed_by(first, comparison)
    if harmed is None:
        return []
    order = list(comparison.errors)
    between = order[order.index(first) : order.index(harmed)]
    spec = trials.spec("with nothing patched between two faults")
    errors = trials.replay(comparison, spec, [*between, harmed], free=between)
    if harmed not in errors:
        return []
    shrinks = largest(errors[harmed]) < HARMED * largest(comparison.errors[harmed])
    if not shrinks:
        return []
    # Every block runs the same code, so what is no counterpart here is none in the others.
    wrong = {
        _in_any_block(match)
        for match in between
        if largest(errors.get(match, comparison.errors[match])) > trials.close or match is first
    }
    return [match for match in order if _in_any_block(match) in wrong and match is not harmed]


def _may_be_harmed_by(first: Match, comparison: Comparison) -> Match | None:
    """The later fault that a patch of this one may have caused."""
    faults = comparison.faults[comparison.faults.index(first) :]
    second = next((match for match in faults if in_any_call(match) != in_any_call(first)), None)
    if second is None:
        return None
    order = list(comparison.errors)
    follows_at_once = order.index(second) == order.index(first) + 1
    if not (follows_at_once or may_be_deliberate(first, comparison)):
        return None
    if comparison.stands_alone(second):
        return None
    if _parent(second) != _parent(first):
        return second
    # Faults that follow each other at once, as Q's and K's, are passed over together.
    following = faults[faults.index(second) :][:MAX_IN_A_ROW]
    return [match for match in following if _parent(match) == _parent(first)][-1]


def _parent(match: Match) -> str:
    return match.tap.module.rpartition(".")[0]


def _in_any_block(match: Match) -> str:
    return pattern(str(match.tap))
