"""The precision in which each side is run, and the weights that are rounded to the other's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from .. import backends
from ..backends.protocol import Capability, Model
from ..core.modules import Inventory, is_matrix
from ..core.taps import Event, Finished
from ..core.tensors import HALF, coarsest
from ..sides.recordings.scopes import Unavailable, extra
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side, parameters
from ..weights.equal_weights import equal_weights, stacks
from .reruns import Reruns


@dataclass(frozen=True)
class Regime:
    """What is rounded, so that both sides hold the values of the one that is stored in 16 bits."""

    dtype: str | None = None  # that side's, to which the inputs are rounded too
    shared: tuple[str, ...] = ()  # the reference's weights that the candidate holds rounded
    unrounded: tuple[str, ...] = ()  # the candidate's that the reference holds rounded
    # Rounded weights that the other side does not hold, whose rounding is therefore noise:
    folded: bool = False  # the candidate has such parameters
    tables: tuple[str, ...] = ()  # the candidate's buffers
    own: tuple[str, ...] = ()  # the reference's parameters and buffers
    offloaded: bool = False  # so nothing could be rounded


def plan_regime(
    ref: Inventory, cand: Inventory, precision: str, sides: tuple[Side, Side]
) -> Regime:
    if precision not in HALF:
        # A run under autocast may have left a table that it cast in the model.
        own, tables = (
            tuple(w.name for w in inventory.weights if w.dtype == side.arithmetic.autocast)
            for inventory, side in zip((ref, cand), sides)
        )
        return Regime(tables=tables, own=own)
    if not can_round(ref, cand):
        return Regime(precision, offloaded=True)
    there, back = plan_rounding(ref, cand), plan_rounding(cand, ref)
    return Regime(
        precision,
        shared=tuple(there.shared),
        unrounded=tuple(back.shared) if sides[1].precision != precision else (),
        folded=bool(there.unshared),
        tables=tuple(there.tables),
        own=(*back.unshared, *back.tables),
    )


@dataclass(frozen=True)
class Digits:
    """How many digits the comparison has."""

    upcasts: Callable[[], bool]  # the candidate computes in float64 when it is asked to
    upcast_from: str | None  # its precision, if it is run so throughout
    coarse: dict[str, str]  # why a 16-bit side's own noise is the least that can be seen, with it
    floor: str  # the dtype whose roundoff is the least noise anywhere
    rough: str  # the coarsest rounding that is left somewhere


def digits_of(
    reference: Side, upcast: bool, candidate: Side, regime: Regime, outputs: str
) -> Digits:
    """`upcast` says whether the reference was, and `outputs` is the candidate's coarsest dtype."""
    shown = outputs if outputs in HALF else None  # 16 bits that its weights need not have
    throughout = upcast or is_lossy(candidate) or bool(shown)
    asked = cache(partial(upcasts, candidate, throughout=throughout))
    able = throughout and asked()  # otherwise only a fault makes that worth a run
    obstacles = {
        "the reference cannot be upcast": None if upcast else reference.digits,
        "the candidate cannot be upcast": None if able else candidate.digits,
        "weights are offloaded": regime.dtype if regime.offloaded else None,
    }
    coarse = {why: dtype for why, dtype in obstacles.items() if dtype and dtype in HALF}
    double = {reference.precision, candidate.precision} - {None} == {"float64"}
    floor = coarsest("float64" if double else "float32", *coarse.values())
    half = coarsest(regime.dtype, reference.arithmetic.autocast, candidate.arithmetic.autocast)
    rounded = half if regime.folded or regime.tables or regime.own else None
    rough = coarsest(floor, rounded, reference.arithmetic.fallback, candidate.arithmetic.fallback)
    upcast_from = coarsest(precision_of(candidate), shown) if throughout and able else None
    return Digits(asked, upcast_from, coarse, floor, rough)


def emulating(side: Side, dtype: str) -> RunSpec | None:
    """The run that rounds about as much as a runtime in `dtype` would, if it can be made."""
    if len(side.models) != 1 or Capability.PATCH not in side.can:
        return None
    weights = (tuple(parameters(side.models[0])), dtype)
    why = f"to see what {dtype} costs it"
    return RunSpec(why, round_inputs=dtype, round_weights=weights, round_activations=dtype)


def is_lossy(side: Side) -> bool:
    """Whether it computes with 16 bits' digits, whose noise would hide a fault."""
    return side.digits in HALF


def precision_of(side: Side) -> str:
    """What a run in float64 is told. Under TF32 a cast to 16 bits is still part of the logic."""
    return coarsest(side.precision or "float32", side.arithmetic.autocast)


def upcasts(side: Side, *, throughout: bool) -> bool:
    """Whether its layers compute in float64 when asked to; `throughout`, to the end of a run."""
    if side.precision == "float64" or Capability.FLOAT64 not in side.can:
        return False
    if throughout and side.arithmetic.runs_in_float64 is None:
        with backends.keeping_rng():
            Reruns(side, lambda output: {}).in_float64(precision_of(side))
    if throughout and not side.arithmetic.runs_in_float64:
        return False
    dtypes = []

    def hook(event: Event) -> None:
        floats = [t.dtype for t in event.tensors.values() if "float" in t.dtype]
        if event.edge == "out" and floats:
            dtypes.extend(floats)
            raise Finished

    try:
        side.watch(RunSpec("to see if it can be upcast", upcast_from=precision_of(side)), hook)
    except RunError:
        return False
    return any(map(side.arithmetic.is_upcast, dtypes))


@dataclass(frozen=True)
class Rounding:
    shared: list[str]  # the finer model's weights that the coarser one holds rounded
    unshared: list[str]  # the coarser one's parameters that are no such rounding, as when folded
    tables: list[str]  # its buffers that are none, as where the finer one computes them each time


def take_inventory(model: Model, dtype: str) -> Inventory:
    return Inventory(model.layers(), model.fingerprints(dtype))


def plan_rounding(fine: Inventory, coarse: Inventory) -> Rounding:
    equals = equal_weights(fine, coarse)
    for stack in stacks(fine, coarse):
        for name in stack.cand:
            equals.setdefault(name, set(stack.ref))
    halves = [weight for weight in coarse.weights if weight.dtype in HALF]
    # Rounded apart to bfloat16 and to float16, weights differ by an ulp up here and down there,
    # and in a few of them that cancels in the fingerprint.
    two_kinds = {weight.dtype for weight in (*fine.weights, *halves)}.issuperset(HALF)
    if two_kinds and 2 * sum(w.name in equals for w in halves if is_matrix(w)) < sum(
        map(is_matrix, halves)
    ):
        equals = {}
    shared = {name for weight in halves for name in equals.get(weight.name, ())}
    own = [w for w in halves if w.name not in equals and not w.tied_to]
    return Rounding(
        [w.name for w in fine.weights if w.name in shared and not w.tied_to],
        [w.name for w in own if not w.buffer],
        [w.name for w in own if w.buffer],
    )


def plan_between(fine: Side, coarse: Side, dtype: str) -> Rounding | None:
    """None unless each side runs one model, and the finer one's weights can be rounded."""
    if len(fine.models) != 1 or len(coarse.models) != 1:
        return None
    try:
        with extra("inventory"):
            finer, coarser = (take_inventory(side.models[0], dtype) for side in (fine, coarse))
    except Unavailable:
        return None
    return plan_rounding(finer, coarser) if can_round(finer, coarser) else None


def can_round(*inventories: Inventory) -> bool:
    """Offloaded weights cannot be, which matters only if the sides hold them in other dtypes."""
    weights = [(each, w) for each in inventories for layer in each.layers for w in layer.weights]
    floats = [(each, w) for each, w in weights if "float" in w.dtype and not w.buffer]
    at_hand = all(w.name in each.fingerprints for each, w in floats)
    return at_hand or len({w.dtype for _, w in floats}) == 1
