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
    labelled = list(zip(("reference", "candidate"), specs))
    labelled += [("warning", warning) for warning in warnings]
    for label, text in labelled:
        lines += wrap(f"  {label:<11}", text, " " * 13)
    return "\n".join([*lines, *body(checks, in_python=False)])
