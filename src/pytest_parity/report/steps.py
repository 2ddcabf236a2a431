"""The table of a decoding check, step by step."""

from __future__ import annotations

from collections.abc import Sequence

from ..results import Check, Step
from .words import count, figure, first_few, table

# Steps shown on either side of the first bad one.
BEFORE, AFTER = 2, 6
TOKENS_SHOWN = 3


def step_table(check: Check) -> list[str]:
    first = next((step.index for step in check.steps if not step.ok), 0)
    start, stop = max(first - BEFORE, 0), first + AFTER + 1
    rows: list[Sequence[str]] = [
        ("step", "max |diff|", "KL", "top-1", "reference", "candidate", "")
    ]
    if start:
        rows.append((f"... {count(start, 'earlier step')}: all agree",))
    rows += [_cells(step, step.index == first) for step in check.steps[start:stop]]
    if rest := check.steps[stop:]:
        agreeing = sum(step.ok for step in rest)
        rows.append((f"... {count(len(rest), 'later step')}: {agreeing} agree",))
    return table(rows)


def step_summary(check: Check) -> str:
    top1 = sum(step.top1 for step in check.steps) / len(check.steps)
    kl = max((step.kl for step in check.steps if step.kl is not None), default=None)
    return (
        f"{count(len(check.steps), 'step')}, top-1 agreement {_share(top1)}, KL up to {figure(kl)}"
    )


def _share(share: float) -> str:
    """Never rounded up to 100%."""
    return "100%" if share == 1 else f"{min(share, 0.99):.0%}"


def _cells(step: Step, is_first_bad: bool) -> tuple[str, ...]:
    figures = figure(step.max), figure(step.kl), _share(step.top1)
    tokens = _tokens(step.reference), _tokens(step.candidate)
    return str(step.index), *figures, *tokens, _verdict(step, is_first_bad)


def _tokens(ids: Sequence[int]) -> str:
    return " ".join(first_few(list(map(str, ids)), TOKENS_SHOWN))


def _verdict(step: Step, is_first_bad: bool) -> str:
    if step.tie:
        return "tie"
    if step.ok:
        return "ok"
    return "DIVERGED" if is_first_bad else "diverged"
