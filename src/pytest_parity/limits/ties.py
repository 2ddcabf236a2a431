"""Takes out of two outputs what rounding alone decided, such as which of two experts is chosen.

A side's choice is a tie if the same code chooses otherwise in float64. Both sides are then given
the choices of the reference in float64, so a choice that differs by logic still differs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..backends.runs import Route
from ..core.tensors import HALF, coarsest, roundoff
from ..core.thresholds import FACTOR, TIGHT_TIE, ceiling
from ..phrases import count
from ..sides.runs import Run, RunSpec
from .precision import plan_between
from .reruns import AGAIN, Reruns


@dataclass(frozen=True)
class Untied:
    reference: Reruns
    candidate: Reruns
    outputs: dict[str, Any]  # both sides' tensors, by path
    note: str


def untie(reference: Reruns, candidate: Reruns, agree: bool) -> Untied | None:
    """None if no choice was a tie. It is asked after the noise was measured, and the verdict."""
    sides = reference.side, candidate.side
    digits = coarsest("float32", *(side.digits for side in sides))
    if not any(side.arithmetic.routed for side in sides) or (agree and digits not in HALF):
        return None
    stored = coarsest("float32", *(side.precision for side in sides))
    plans = [plan_between(*pair, stored) for pair in (sides, sides[::-1]) if stored in HALF]
    # What a 16-bit kernel or a folded weight rounds stays rounded in float64.
    rough = coarsest(
        *(side.arithmetic.fallback for side in sides),
        *(stored for plan in plans if plan and plan.unshared),
    )
    slack = max(TIGHT_TIE, FACTOR * roundoff(rough))
    routes: list[Route] = []
    untied, outputs, ties = [], [], 0
    for number, reruns in enumerate((reference, candidate)):
        plan = plans[number] if plans and reruns.side.precision != stored else None
        leader = reruns.following(routes, slack)
        in_float64 = _run_in_float64(leader, plan.shared if plan else [], stored)
        routes = in_float64.log.routes if in_float64.output else []
        follower = reruns.following(routes, ceiling(digits))
        outputs.append(follower.again())
        if not outputs[-1]:
            return None
        own = max(in_float64.log.ties, follower.run(AGAIN).log.ties)
        untied.append(follower if own else reruns)
        ties += own
    if not ties:
        return None
    ref, cand = outputs
    note = (
        f"{count(ties, 'top-k choice')}, as of experts, came to a tie within rounding; both "
        "sides were given the reference's choice in float64, and the rest was judged"
    )
    both = {path: (ref[path], cand[path]) for path in ref if path in cand}
    return Untied(untied[0], untied[1], both, note)


def _run_in_float64(reruns: Reruns, shared: list[str], dtype: str) -> Run:
    side = reruns.side
    spec = RunSpec(
        "to see which top-k choices are ties",
        "routes",
        upcast_from=coarsest("float32", side.precision, side.arithmetic.autocast, dtype),
        round_inputs=dtype,
        round_weights=(tuple(shared), dtype) if shared else None,
    )
    return reruns.run(spec)
