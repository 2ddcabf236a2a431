"""The precision in which each side is run while the two are compared from inside."""

from __future__ import annotations

from dataclasses import dataclass

from .. import backends
from ..backends.protocol import Capability
from ..core.modules import Inventory
from ..core.taps import Event, Finished
from ..core.tensors import HALF, coarsest
from ..runners.runner import RunError, Runner, RunSpec
from .reruns import Reruns
from .rounding import can_round, plan_rounding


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
    ref: Inventory, cand: Inventory, precision: str, sides: tuple[Runner, Runner]
) -> Regime:
    if precision not in HALF:
        # A run under autocast may have left a table that it cast in the model.
        own, tables = (
            tuple(w.name for w in inventory.weights if w.dtype == side.known.log.autocast)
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

    upcasts: bool  # the candidate computes in float64 when it is asked to
    upcast_from: str | None  # its precision, if it is run so throughout
    coarse: dict[str, str]  # why a 16-bit side's own noise is the least that can be seen, with it
    floor: str  # the dtype whose roundoff is the least noise anywhere
    rough: str  # the coarsest rounding that is left somewhere


def digits_of(
    reference: Runner, upcast: bool, candidate: Runner, regime: Regime, outputs: str
) -> Digits:
    """`upcast` says whether the reference was, and `outputs` is the candidate's coarsest dtype."""
    shown = outputs if outputs in HALF else None  # 16 bits that its weights need not have
    throughout = upcast or is_lossy(candidate) or bool(shown)
    able = upcasts(candidate, throughout=throughout)
    obstacles = {
        "the reference cannot be upcast": None if upcast else reference.digits,
        "the candidate cannot be upcast": None if able else candidate.digits,
        "weights are offloaded": regime.dtype if regime.offloaded else None,
    }
    coarse = {why: dtype for why, dtype in obstacles.items() if dtype and dtype in HALF}
    double = {reference.precision, candidate.precision} - {None} == {"float64"}
    floor = coarsest("float64" if double else "float32", *coarse.values())
    half = coarsest(regime.dtype, reference.known.log.autocast, candidate.known.log.autocast)
    rounded = half if regime.folded or regime.tables or regime.own else None
    rough = coarsest(floor, rounded, reference.fallback, candidate.fallback)
    upcast_from = coarsest(precision_of(candidate), shown) if throughout and able else None
    return Digits(able, upcast_from, coarse, floor, rough)


def is_lossy(side: Runner) -> bool:
    """Whether it computes with 16 bits' digits, whose noise would hide a fault."""
    return side.digits in HALF


def precision_of(side: Runner) -> str:
    """What a run in float64 is told. Under TF32 a cast to 16 bits is still part of the logic."""
    return coarsest(side.precision or "float32", side.known.log.autocast)


def upcasts(side: Runner, *, throughout: bool) -> bool:
    """Whether its layers compute in float64 when asked to; `throughout`, to the end of a run."""
    if side.precision == "float64" or Capability.FLOAT64 not in side.can:
        return False
    if throughout and side.known.upcasts is None:
        with backends.keeping_rng():
            Reruns(side, lambda output: {}).in_float64(precision_of(side))
    if throughout and not side.known.upcasts:
        return False
    dtypes = []

    def hook(event: Event) -> None:
        floats = [t.dtype for t in event.tensors.values() if "float" in t.dtype]
        if event.edge == "out" and floats:
            dtypes.extend(floats)
            raise Finished

    try:
        side.run(RunSpec("to see if it can be upcast", upcast_from=precision_of(side)), hook)
    except Finished:
        pass
    except RunError:
        return False
    return any(map(side.is_upcast, dtypes))
