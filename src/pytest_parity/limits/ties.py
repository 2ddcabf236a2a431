"""Takes out of two outputs what rounding alone decided, such as which of two experts is chosen.

A side's choice is a tie if the same code chooses otherwise in float64. Both sides are then given
the choices of the reference in float64, so a choice that differs by logic still differs.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..backends.runs import Route
from ..core.tensors import HALF, Tensor, coarsest, roundoff
from ..core.thresholds import FACTOR, TIGHT_TIE, ceiling
from ..phrases import count
from ..sides.runs import Run, RunSpec
from ..sides.side import Side
from .precision import Rounding, is_lossy, plan_between
from .reruns import AGAIN, Outputs, Reruns


@dataclass(frozen=True)
class Untied:
    reference: Reruns
    candidate: Reruns
    outputs: dict[str, tuple[Tensor, Tensor]]  # both sides' tensors, by path
    note: str


@dataclass(frozen=True)
class _Rerouted:
    """One side, with its ties settled."""

    reruns: Reruns
    outputs: Outputs
    routes: list[Route]  # its choices in float64
    ties: int


def untie(reference: Reruns, candidate: Reruns, agree: bool) -> Untied | None:
    """None if no choice was a tie. It is asked after the noise was measured, and the verdict."""
    if not (reference.side.arithmetic.routed or candidate.side.arithmetic.routed):
        return None
    # In 16 bits a tie may pass for noise, and so widen the limit that the outputs agreed within.
    if agree and not (is_lossy(reference.side) or is_lossy(candidate.side)):
        return None
    breaker = _TieBreaker(reference.side, candidate.side)
    ref = breaker.reroute(reference, routes=[])
    if not ref.outputs:
        return None
    cand = breaker.reroute(candidate, ref.routes)
    ties = ref.ties + cand.ties
    if not cand.outputs or not ties:
        return None
    note = (
        f"{count(ties, 'top-k choice')}, as of experts, came to a tie within rounding; both "
        "sides were given the reference's choice in float64, and the rest was judged"
    )
    paths = [path for path in ref.outputs if path in cand.outputs]
    outputs = {path: (ref.outputs[path], cand.outputs[path]) for path in paths}
    return Untied(ref.reruns, cand.reruns, outputs, note)


class _TieBreaker:
    def __init__(self, reference: Side, candidate: Side) -> None:
        self._digits = coarsest("float32", reference.digits, candidate.digits)
        self._stored = coarsest("float32", reference.precision, candidate.precision)
        # For each side, which of its weights the other holds rounded.
        self._plans: dict[Side, Rounding | None] = {}
        if self._stored in HALF:
            self._plans[reference] = plan_between(reference, candidate, self._stored)
            self._plans[candidate] = plan_between(candidate, reference, self._stored)
        # What a 16-bit kernel or a folded weight rounds stays rounded in float64.
        rough = coarsest(reference.arithmetic.fallback, candidate.arithmetic.fallback)
        if any(plan and plan.unshared for plan in self._plans.values()):
            rough = coarsest(rough, self._stored)
        self._slack_in_float64 = max(TIGHT_TIE, FACTOR * roundoff(rough))

    def reroute(self, reruns: Reruns, routes: list[Route]) -> _Rerouted:
        """In float64 the side follows `routes` at a tie, and in its own precision that run."""
        exact = self._run_in_float64(reruns, routes)
        exact_routes = exact.log.routes if exact.output else []
        follower = reruns.following(exact_routes, ceiling(self._digits))
        again = follower.run(AGAIN)
        ties = max(exact.log.ties, again.log.ties)
        return _Rerouted(follower if ties else reruns, again.output, exact_routes, ties)

    def _run_in_float64(self, reruns: Reruns, routes: list[Route]) -> Run:
        side, dtype = reruns.side, self._stored
        plan = self._plans.get(side)
        shared = tuple(plan.shared) if plan and side.precision != dtype else ()
        spec = RunSpec(
            "to see which top-k choices are ties",
            "routes",
            upcast_from=coarsest("float32", side.precision, side.arithmetic.autocast, dtype),
            round_inputs=dtype,
            round_weights=(shared, dtype) if shared else None,
        )
        return reruns.following(routes, self._slack_in_float64).run(spec)
