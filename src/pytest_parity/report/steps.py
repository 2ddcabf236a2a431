"""The table of a decoding check, step by step."""

from __future__ import annotations

from collections.abc import Sequence

from ..results import Check, Step
from .words import count, figure, table

# Steps shown on either side of the first bad one.
BEFORE, AFTER = 2, 6
TOKENS_SHOWN = 3


def step_table(check: Check) -> list[str]:
    first = next((step.index for step in check.steps if not step.ok), 0)
    start, stop = max(first - BEFORE, 0), first + AFTER + 1
    rows: list[Sequence[str]] = [
        ("step", "max |diff|", "KL", "top-1", "reference", "candidate", "")
    ]
    rows += [(f"... {count(start, 'earlier step')}: all agree",)] * bool(start)
    rows += [_cells(step, step.index == first) for step in check.steps[start:stop]]
    if rest := check.steps[stop:]:
        rows.append((f"... {count(len(rest), 'later step')}: {sum(s.ok for s in rest)} agree",))
    return table(rows)


def step_summary(check: Check) -> str:
    top1 = sum(step.top1 for step in check.steps) / len(check.steps)
    kl = max((step.kl for step in check.steps if step.kl is not None), default=None)
    return (
        f"{count(len(check.steps), 'step')}, top-1 agreement {_share(top1)}, KL up to {figure(kl)}"
    )


def _share(share: float) -> str:
    return f"{share if share == 1 else min(share, 0.99):.0%}"


def _cells(step: Step, first: bool) -> tuple[str, ...]:
    verdict = "tie" if step.tie else "ok" if step.ok else "DIVERGED" if first else "diverged"
    tokens = (
        " ".join(map(str, side[:TOKENS_SHOWN])) + " ..." * (len(side) > TOKENS_SHOWN)
        for side in (step.reference, step.candidate)
    )
    return str(step.index), figure(step.max), figure(step.kl), _share(step.top1), *tokens, verdict
