"""The precision in which each side is run while the two are compared from inside."""

from __future__ import annotations

from dataclasses import dataclass

from ..frameworks.protocol import Event
from ..models.sides import Side, SideError
from ..numerics.tensors import HALF, coarsest
from .reruns import Reruns
from .shortcuts import Finished


@dataclass(frozen=True)
class Regime:
    """How the reference is run so that it is comparable with the candidate."""

    dtype: str | None = None  # the 16-bit side's, to which the inputs and `shared` are rounded
    shared: tuple[str, ...] = ()
    folded: bool = False  # the candidate has rounded parameters of its own
    own: tuple[str, ...] = ()  # the reference's rounded weights that the candidate does not hold


def is_lossy(side: Side) -> bool:
    """Whether it computes with 16 bits' digits, whose noise would hide a fault."""
    return side.digits in HALF


def precision_of(side: Side) -> str:
    """What `Side.run` is told. Under TF32 a cast to 16 bits is still part of the logic."""
    return coarsest(side.precision or "float32", side.known.log.autocast)


def upcasts(side: Side, *, throughout: bool) -> bool:
    """Whether its layers compute in float64 when asked to; `throughout`, to the end of a run."""
    if side.precision == "float64":
        return False
    if throughout and side.known.upcasts is None:
        Reruns(side, lambda output: {}).wide(precision_of(side))
    if throughout and not side.known.upcasts:
        return False
    dtypes = []

    def visit(event: Event) -> None:
        floats = [t.dtype for t in event.tensors.values() if "float" in t.dtype]
        if event.edge == "out" and floats:
            dtypes.extend(floats)
            raise Finished

    try:
        with side.resetting(), side.models[0].intercept(visit):
            side.run(wide=precision_of(side))
    except Finished:
        pass
    except SideError:
        return False
    return any(map(side.is_upcast, dtypes))
