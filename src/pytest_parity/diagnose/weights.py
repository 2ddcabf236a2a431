"""`weight-transposed`, `weight-permuted`, `weight-differs` and `buffer-differs`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.matches import Link, Match
from ..core.tensors import Array
from ..verdict.causes import Cause
from .accounts import account_for, is_negated, side_as_a_square
from .counterparts import TrialWeight, trial_weights, weights_of
from .fault import Fault, Guess, Idea, Repair, confirm
from .functions import BY_SETTING, FUNCTIONS
from .inventory import other_size
from .layout import order_in_words, other_order
from .rope import base_wanted
from .site import Site

# Of the ways to fill a segment's weights, so many are ranked, and the likeliest few are tried.
MAX_RANKED, MAX_COMBINATIONS = 4096, 12
_SOME_ORDER = "another order"


class WeightRepair(NamedTuple):
    weights: dict[Op, Array]  # the right values, the largest weight first
    trial: Array | None  # the segment's result with them


def reordered_channels(fault: Fault) -> Iterator[Idea]:
    """The search has shown that the reference's order repairs what follows. But whose order?"""
    site = fault.site
    if site is None or not site.reordered:
        return
    order = _order_of_channels(site.match)
    if not _weight_may_set_the_order(fault, site):
        yield from other_order(fault)
        yield Repair(None, "layout", f"the channels are in {order}", shown=True)
        return
    repair = _confirmed_repair_of_weights(fault)
    if repair and order == _SOME_ORDER:  # the repair's own words say more
        yield repair
    message = f"its weight gives the channels in {order}; the code after it needs the reference's"
    # Exchanging the parts of a fused result, as the search did, exchanges its weight's blocks.
    shown = _is_fused(site.match)
    yield Repair(repair.trial if repair else None, "weight-permuted", message, shown=shown)
    yield Guess("weight-permuted", message)


def _is_fused(match: Match) -> bool:
    """Whether it is several of the reference's tensors side by side, as Q, K and V are."""
    bands = [link.alignment.cand_columns for link in match.links]
    return len(bands) > 1 and all(isinstance(band, range) for band in bands)


def _order_of_channels(match: Match) -> str:
    if _is_fused(match):
        links = sorted(match.links, key=_first_column)
        names = (link.activation.tap.module.rpartition(".")[2] for link in links)
        return f"the order {', '.join(names)}"
    alignment = match.links[0].alignment
    columns = alignment.ref_columns or alignment.cand_columns
    return order_in_words(np.array(columns)) if columns and len(match.links) == 1 else _SOME_ORDER


def _first_column(link: Link) -> int:
    columns = link.alignment.cand_columns
    return columns[0] if columns else 0


def _weight_may_set_the_order(fault: Fault, site: Site) -> bool:
    if not site.is_layer_result or site.match.ref_module is None or not site.layer.weights:
        return False
    # The parts of a fused result are in the order of its weight's blocks, each of which is right.
    if _is_fused(site.match):
        return True
    return not _has_the_right_weights(fault)


def _has_the_right_weights(fault: Fault) -> bool:
    """False if that is not known, as with a recorded reference."""
    by_weight = trial_weights(fault)
    return bool(by_weight) and all(trials and trials[0].held for trials in by_weight.values())


def _confirmed_repair_of_weights(fault: Fault) -> Repair | None:
    """The first that its trial bears out, if that confirms it."""
    for repair in other_weights(fault):
        if explanation := confirm(fault, repair):
            return repair if explanation.confirmed else None
    return None


def other_weights(fault: Fault) -> Iterator[Repair]:
    """The reference's weights are tried, and then the candidate's own in other layouts."""
    site, program = fault.site, fault.program
    if site is None or program is None or not weights_of(fault):
        return
    if any(other_size(fault)):
        return
    bases: list[Edits] = [{}]
    # A Keras layer may hold the activation that the candidate applies after its own.
    if activation := BY_SETTING.get(str(site.ref_settings().get("activation"))):
        bases.append({program.result: FUNCTIONS[activation]})
    for base in bases:
        if repair := right_weights(fault, base):
            yield _with_its_account(site, program, repair)
    for op, base in itertools.product(weights_of(fault), bases):
        for cause, words, right in _rearranged(program.value(op)):
            yield Repair({**base, op: right}, cause, f"{op.weight} {words}", op.weight)


def _with_its_account(site: Site, program: Program, repair: WeightRepair) -> Repair:
    """The largest weight names the cause, as the bias only follows its rows."""
    largest, *others = repair.weights
    right = repair.weights[largest]
    cause, message = account_for(site, largest, right, program.value(largest))
    if others:
        roles = ", ".join(str(op.weight).rpartition(".")[2] for op in others)
        message += f"; the repair also changed its {roles}"
    wants = base_wanted(right) if right.ndim == 1 else None  # it may be a rotary table
    # A sign is often moved on purpose, as where the two sides subtract in opposite orders.
    ambiguous = is_negated(right, program.value(largest))
    return Repair(repair.trial, cause, message, largest.weight, ambiguous, wants=wants)


def right_weights(fault: Fault, base: Edits) -> WeightRepair | None:
    """The fewest of the reference's weights that repair the segment, together with these edits."""
    by_weight = {op: trials for op, trials in trial_weights(fault).items() if trials}
    combinations = itertools.islice(itertools.product(*by_weight.values()), MAX_RANKED)
    for chosen in sorted(combinations, key=_unlikeliness)[:MAX_COMBINATIONS]:
        changed = {op: weight.values for op, weight in zip(by_weight, chosen) if not weight.held}
        if not changed:
            continue
        trial = fault.rerun({**base, **changed})
        if fault.repairs(trial):
            largest_first = sorted(changed, key=lambda op: -changed[op].size)
            return WeightRepair({op: changed[op] for op in largest_first}, trial)
    return None


def _unlikeliness(chosen: tuple[TrialWeight, ...]) -> tuple[int, int, int]:
    """A source serves once, few weights are wrong, and both sides list theirs in one order."""
    ranks = [weight.rank for weight in chosen]
    reused = len(ranks) - len(set(ranks))
    wrong = sum(not weight.held for weight in chosen)
    out_of_order = sum(a > b for a, b in itertools.combinations(ranks, 2))
    return reused, wrong, out_of_order


def _rearranged(held: Array) -> Iterator[tuple[Cause, str, Array]]:
    """Repairs that need nothing of the reference, which may be recorded, or folded here."""
    shape = held.shape
    for a, b in itertools.combinations(range(held.ndim), 2):
        if shape[a] == shape[b] > 1:
            axes = "" if held.ndim == 2 else f" in its axes {a} and {b}"
            yield "weight-transposed", f"must be transposed{axes}", held.swapaxes(a, b)
    if side := side_as_a_square(held):
        right = held.reshape(side, side).T.reshape(shape)
        yield "weight-transposed", f"must be transposed, as a {side} x {side} matrix", right
    # A kernel's taps are its last axes in torch, and its first in Keras.
    for taps in (range(2, held.ndim), range(held.ndim - 2)):
        if taps and 1 < max(shape[axis] for axis in taps) <= min(shape[0], 32) * 32:
            yield "weight-permuted", "has its taps reversed", np.flip(held, tuple(taps))


def unmatched_weights(fault: Fault) -> Iterator[Idea]:
    """From fingerprints alone, which a recorded reference has too."""
    site = fault.site
    if site is None or not site.weights_differ:
        return
    floats = [w for w in site.layer.weights if "float" in w.dtype and not w.is_constant]
    unmatched = [weight for weight in floats if weight.name not in site.modules.equals]
    if unmatched:
        only_buffers = all(weight.buffer for weight in unmatched)
        roles = " and ".join(weight.role for weight in unmatched)
        message = f"no weight of the reference has the values of its {roles}"
        yield Guess("buffer-differs" if only_buffers else "weight-differs", message)
