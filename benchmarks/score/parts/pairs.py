"""Small pairs with every kind of side. All of them run, and all that is reported is stored."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.score.draw import Draw
from benchmarks.score.outcomes import FALSE_ALARM, FALSE_PASS, UNSURE, Outcome
from benchmarks.score.pairs.asking import Reply
from benchmarks.score.pairs.catalogue import PAIRS


def cases(draw: Draw) -> dict[str, list[str]]:
    return {side: list(pairs) for side, pairs in PAIRS.items()}


def score(side: str, names: list[str]) -> Iterator[Outcome]:
    for name in names:
        pair = PAIRS[side][name]
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            reply = pair.ask()
        if not any(reply.runs.values()):
            raise RuntimeError("no run was logged, so a count of runs would pass for no reason")
        yield Outcome(_flaws(reply, pair.is_faulty), _facts(reply), reply.runs, reply.report)


def _flaws(reply: Reply, is_faulty: bool) -> list[str]:
    if reply.verdict == "unsure":
        return [UNSURE]
    if reply.verdict == "same" and is_faulty:
        return [FALSE_PASS]
    if reply.verdict == "different" and not is_faulty:
        return [FALSE_ALARM]
    return []


def _facts(reply: Reply) -> dict[str, Any]:
    findings, gaps = [], set()
    for check in reply.checks:
        for finding in check.findings:
            findings.append([check.name, finding.candidate, finding.cause, finding.confirmed])
        gaps.update(f"{gap.kind}: {gap.state}" for gap in check.gaps)
    return {
        "verdict": reply.verdict,
        # With these two, runs cannot be saved unseen by leaving out a check or an input.
        "checks": [check.name for check in reply.checks],
        "probed": sum(len(check.tried or ()) for check in reply.checks),
        "findings": findings,
        "gaps": sorted(gaps),
    }
