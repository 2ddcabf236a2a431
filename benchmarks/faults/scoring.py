"""Run `bisect` on a case and hold its findings against the known answer."""

from __future__ import annotations

import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from benchmarks.faults.case import Case, Fault, Port


@dataclass(frozen=True)
class Claim:
    """What a tool said about one place."""

    place: str | None
    cause: str = "unknown"
    confirmed: bool = False


@dataclass(frozen=True)
class Score:
    """One tool's answer to one case. `ok` is None if it raised, which earns nothing."""

    case: Case
    ok: bool | None
    claims: tuple[Claim, ...] = ()
    seconds: float = 0.0
    report: str = ""

    @property
    def false_alarm(self) -> bool:
        return not self.case.faults and not self.ok

    @property
    def seen(self) -> int:
        return len(self.case.faults) if self.ok is False else 0

    @property
    def placed(self) -> list[tuple[Fault, Claim]]:
        faults = self.case.faults
        return [(faults[f], self.claims[c]) for f, c in self._pairs.items()]

    @property
    def missed(self) -> list[Fault]:
        return [fault for f, fault in enumerate(self.case.faults) if f not in self._pairs]

    @property
    def extra(self) -> list[Claim]:
        """Findings that place no fault. A second finding for one fault is among them."""
        return [claim for c, claim in enumerate(self.claims) if c not in self._pairs.values()]

    @property
    def misnamed(self) -> list[tuple[Fault, Claim]]:
        return [(fault, claim) for fault, claim in self.placed if claim.cause not in fault.causes]

    @property
    def problems(self) -> list[str]:
        """All that was wrong with the answer, in words. Empty for a perfect one."""
        if self.ok is None:
            return [f"RAISED {self.report.strip().splitlines()[-1]}"]
        if self.ok and self.case.faults:
            return ["FALSE PASS"]
        return [
            *(["FALSE ALARM"] if self.false_alarm else []),
            *(f"missed {fault.places[0]!r} ({fault.causes[0]})" for fault in self.missed),
            *(f"extra {claim.place!r} ({claim.cause})" for claim in self.extra),
            *(
                f"{'CONFIRMED' if claim.confirmed else 'named'} {claim.cause} "
                f"for {fault.causes[0]} at {claim.place!r}"
                for fault, claim in self.misnamed
            ),
        ]

    @property
    def _pairs(self) -> dict[int, int]:
        return _match(self.case.faults, self.claims) if self.ok is False else {}


def _match(faults: Sequence[Fault], claims: Sequence[Claim]) -> dict[int, int]:
    """Pair as many faults as can be with one claim each; adjacent faults may share a place."""
    owner: dict[int, int] = {}

    def seat(f: int, tried: set[int]) -> bool:
        for c, claim in enumerate(claims):
            if claim.place in faults[f].places and c not in tried:
                tried.add(c)
                if c not in owner or seat(owner[c], tried):
                    owner[c] = f
                    return True
        return False

    for f in range(len(faults)):
        seat(f, set())
    return dict(sorted((f, c) for c, f in owner.items()))


def score_port(case: Case, port: Port) -> Score:
    from pytest_parity import Parity

    torch.manual_seed(0)  # a port with dropout on must not depend on what ran before it
    start = time.perf_counter()
    try:
        check = Parity().bisect(
            port.reference,
            port.candidate,
            inputs=port.inputs,
            ref_call=port.ref_call,
            cand_call=port.cand_call,
            mask=port.mask,
        )
    except Exception:
        return Score(case, None, (), time.perf_counter() - start, traceback.format_exc())
    seconds = time.perf_counter() - start
    claims = tuple(Claim(f.candidate, f.cause, f.confirmed) for f in check.findings)
    return Score(case, bool(check.ok), claims, seconds, str(check))


def score(case: Case) -> Score:
    """Build a case and score `bisect` on it."""
    with case.build() as port:
        return score_port(case, port)
