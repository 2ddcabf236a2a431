"""`weight-transposed`, `weight-permuted`, `weight-differs` and `buffer-differs`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..backends.programs import Edits, Op
from ..core.modules import Weight
from ..core.tensors import Array, Tensor
from ..verdict.causes import Cause
from ..weights.repairs import account, where
from .activation import BY_SETTING, FUNCTIONS
from .counterparts import Choice, choices_of, equal, weights_of
from .fault import Fault, Guess, Idea, Repair, confirm
from .inventory import other_size
from .layout import order_in_words, other_order
from .rope import base_wanted
from .site import Site

MAX_COMBINATIONS = 12
_SAMPLE = 4096


def reordered_channels(fault: Fault) -> Iterator[Idea]:
    """The search has shown that the reference's order repairs what follows. But whose order?"""
    site = fault.site
    if site is None or not site.reordered:
        return
    match = site.match
    held = match.links[0].alignment.ref_columns or match.links[0].alignment.cand_columns
    order = order_in_words(np.array(held)) if held and len(match.links) == 1 else "another order"
    bands = [link.alignment.cand_columns for link in match.links]
    fused = len(bands) > 1 and all(isinstance(band, range) for band in bands)
    if fused:
        links = sorted(match.links, key=lambda link: (link.alignment.cand_columns or [0])[0])
        names = (link.activation.tap.module.rpartition(".")[2] for link in links)
        order = f"the order {', '.join(names)}"
    weighted = (
        match.origin.tap.edge == "out" and match.ref_module is not None and site.layer.weights
    )
    choices = choices_of(fault) if weighted else {}
    # The parts of a fused result are in the order of its weight's blocks, each of which is right.
    in_order = not fused and choices and all(each and each[0].held for each in choices.values())
    if not weighted or in_order:
        yield from other_order(fault)
        yield Repair(None, "layout", f"the channels are in {order}", shown=True)
    tried = ((idea, confirm(fault, idea)) for idea in other_weights(fault))
    idea = next((idea if found.confirmed else None for idea, found in tried if found), None)
    if idea and order == "another order":
        yield idea
    message = f"its weight gives the channels in {order}; the code after it needs the reference's"
    # Exchanging the parts of a fused result, as the search did, exchanges its weight's blocks.
    yield Repair(idea.trial if idea else None, "weight-permuted", message, shown=fused)
    yield Guess("weight-permuted", message)


def other_weights(fault: Fault) -> Iterator[Repair]:
    site, program = fault.site, fault.program
    if site is None or program is None or not weights_of(fault):
        return
    if any(other_size(fault)):
        return
    bases: list[Edits] = [{}]
    # A Keras layer may hold the activation that the candidate applies after its own.
    if fused := BY_SETTING.get(str(site.settings().get("activation"))):
        bases.append({program.result: FUNCTIONS[fused]})
    for base in bases:
        if repaired := right_weights(fault, base):
            # The largest weight names the cause, as the bias only follows its rows.
            (op, right), *others = repaired[0].items()
            cause, message = account_for(site, op, right, program.value(op))
            names = ", ".join(str(each.weight).rpartition(".")[2] for each, _ in others)
            also = f"; the repair also changed its {names}" if others else ""
            wants = base_wanted(right) if right.ndim == 1 else None
            yield Repair(repaired[1], cause, message + also, op.weight, wants=wants)
    for op, base in itertools.product(weights_of(fault), bases):
        for cause, words, right in _rearranged(program.value(op)):
            yield Repair({**base, op: right}, cause, f"{op.weight} {words}", op.weight)


def unmatched_weights(fault: Fault) -> Iterator[Idea]:
    """From fingerprints alone, which a recorded reference has too."""
    site = fault.site
    if site is None or not site.weights_differ:
        return
    equals = site.modules.equals
    odd = [w for w in site.layer.weights if "float" in w.dtype and w.name not in equals]
    if odd := [weight for weight in odd if not weight.is_constant]:
        cause: Cause = (
            "buffer-differs" if all(weight.buffer for weight in odd) else "weight-differs"
        )
        names = " and ".join(weight.role for weight in odd)
        yield Guess(cause, f"no weight of the reference has the values of its {names}")


def right_weights(fault: Fault, base: Edits) -> tuple[dict[Op, Array], Any] | None:
    """The fewest of the reference's weights that repair the segment, largest first; the result."""
    choices = {op: each for op, each in choices_of(fault).items() if each}
    combinations = itertools.islice(itertools.product(*choices.values()), _SAMPLE)
    for chosen in sorted(combinations, key=_unlikeliness)[:MAX_COMBINATIONS]:
        repair = {op: c.values for op, c in zip(choices, chosen) if not c.held}
        if repair and fault.repairs(trial := fault.rerun({**base, **repair})):
            return dict(sorted(repair.items(), key=lambda item: -item[1].size)), trial
    return None


def _unlikeliness(chosen: tuple[Choice, ...]) -> tuple[int, int, int]:
    """A source serves once, few weights are wrong, and both sides list theirs in one order."""
    ranks = [each.rank for each in chosen]
    inversions = sum(a > b for a, b in itertools.combinations(ranks, 2))
    return len(ranks) - len(set(ranks)), sum(not each.held for each in chosen), inversions


def account_for(site: Site, op: Op, right: Array, held: Array) -> tuple[Cause, str]:
    right, name = Tensor.of(right, op.dtype).values().astype(held.dtype), op.weight
    weight: Weight | None = next(
        (w for w in site.modules.cand.weights if w.name == op.weight), None
    )
    cause: Cause = "buffer-differs" if weight and weight.buffer else "weight-differs"
    differs = ~np.isclose(right, held, rtol=1e-6, atol=0)
    if differs.mean() > 0.5 and (message := never_loaded(name, held)):
        return cause, message
    found = None
    if math.isclose(*(float(np.abs(a).sum(dtype=float)) for a in (right, held)), rel_tol=1e-7):
        square = math.isqrt(held.size)
        if square**2 == held.size and held.squeeze().ndim > 2 and _is_square(held.shape):
            ref, cand = (Tensor.of(each.reshape(square, square)) for each in (right, held))
            found = account(ref, cand, equal)
        found = found or account(Tensor.of(right), Tensor.of(held), equal)
    if found and found[0].startswith("weight"):
        return found[0], f"{name}: {found[1]}"
    step = slice(None, None, max(1, held.size // _SAMPLE) | 1)
    if differs.flat[step].mean() > 0.5:
        found = account(Tensor.of(right.flat[step]), Tensor.of(held.flat[step]), equal)
    if found and found[0] == "precision":
        return "precision", f"{name}: {found[1]}"
    # A fingerprint is a sum, which a change of sign can leave as it was.
    if len(others := site.modules.equals.get(name or "", ())) == 1 and differs.mean() > 0.5:
        return cause, f"{name} has the values of another weight, the reference's {min(others)}"
    return cause, f"{name} is not the reference's: {found[1] if found else where(differs, held)}"


def never_loaded(name: str | None, held: Array) -> str | None:
    """The words for a weight that has one value throughout, as many start out."""
    if held.size > 1 and held.flat[0] == held.flat[-1] and held.min() == held.max():
        return f"{name} is all {held.flat[0]:g}, as if it was never loaded"
    return None


def _is_square(shape: tuple[int, ...]) -> bool:
    return math.isqrt(math.prod(shape)) in itertools.accumulate(shape, operator.mul)


def _rearranged(held: Array) -> Iterator[tuple[Cause, str, Array]]:
    """Repairs that need nothing of the reference, which may be recorded, or folded here."""
    shape = held.shape
    for a, b in itertools.combinations(range(held.ndim), 2):
        if shape[a] == shape[b] > 1:
            axes = "" if held.ndim == 2 else f" in its axes {a} and {b}"
            yield "weight-transposed", f"must be transposed{axes}", held.swapaxes(a, b)
    side = math.isqrt(held.size)
    if held.squeeze().ndim > 2 and side**2 == held.size and _is_square(shape):
        right = held.reshape(side, side).T.reshape(shape)
        yield "weight-transposed", f"must be transposed, as a {side} x {side} matrix", right
    for space in (range(2, held.ndim), range(held.ndim - 2)):
        if space and 1 < max(shape[axis] for axis in space) <= min(shape[0], 32) * 32:
            yield "weight-permuted", "has its taps reversed", np.flip(held, tuple(space))
