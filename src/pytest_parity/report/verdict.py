"""The report of `parity check`, which leads with the verdict."""

from __future__ import annotations

from collections.abc import Sequence

from ..results import Check
from ..verdict.policy import overall
from .terminal import body, gist
from .words import wrap


def verdict(checks: Sequence[Check], specs: Sequence[str], warnings: Sequence[str]) -> str:
    word = overall(check.verdict for check in checks).upper()
    lines = wrap(f"{word}: ", gist(checks), "  ")
    for label, text in (
        *zip(("reference", "candidate"), specs),
        *(("warning", w) for w in warnings),
    ):
        lines += wrap(f"  {label:<11}", text, " " * 13)
    return "\n".join([*lines, *body(checks, in_python=False)])
