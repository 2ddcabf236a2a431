"""The report of `parity check`, which leads with the verdict."""

from __future__ import annotations

from collections.abc import Sequence

from ..results import Check
from .terminal import render
from .words import wrap


def verdict(checks: Sequence[Check], specs: Sequence[str], warnings: Sequence[str]) -> str:
    headline, _, body = render(checks).partition("\n")
    word = "SAME" if all(checks) else "DIFFERENT"
    lines = wrap(f"{word}: ", headline.removeprefix("parity: "), "  ")
    for label, text in (
        *zip(("reference", "candidate"), specs),
        *(("warning", w) for w in warnings),
    ):
        lines += wrap(f"  {label:<11}", text, " " * 13)
    return "\n".join([*lines, body])
