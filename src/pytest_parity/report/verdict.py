"""The report of `parity check`, which leads with the verdict."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..results import Check
from ..verdict.policy import overall
from .terminal import body, gist
from .words import wrap


def verdict(
    checks: Sequence[Check], specs: Sequence[str], warnings: Sequence[str], *, verbose: bool = False
) -> str:
    outcome = overall(check.verdict for check in checks)
    headline = wrap(f"{outcome.upper()}: ", gist(checks), "  ")
    rest = body(checks, in_python=False, verbose=verbose)
    sides = _labelled(zip(("reference", "candidate"), specs))
    warned = _labelled(("warning", warning) for warning in warnings)
    if outcome != "different":
        return "\n".join([*headline, *sides, *warned, *rest])
    # Nothing comes between a failure and its fix.
    closing = [*sides, *warned] if verbose else warned
    return "\n".join([*headline, *rest, *closing])


def _labelled(texts: Iterable[tuple[str, str]]) -> list[str]:
    return [line for label, text in texts for line in wrap(f"  {label:<11}", text, " " * 13)]
