"""Which of a finding's lines of source a short report shows."""

from __future__ import annotations

import os
import re

from ..backends.recording import is_stock
from ..results import Finding, Line
from .words import printable

MAX_CONCERNED = 3


def is_settled(finding: Finding) -> bool:
    """Whether the cause is confirmed and the place is sure, so that other leads are of no use."""
    if not finding.confirmed or finding.cause == "unknown":
        return False
    if finding.inputs_agree or finding.setting is not None:
        return True
    # Functional code has no inputs of its own to agree. A repair of one call there names its line.
    return any(f"({position(line)})" in finding.message for line in finding.lines)


def position(line: Line) -> str:
    return printable(f"{os.path.basename(line.file)}:{line.number}")


def cited(finding: Finding, side: str, *, verbose: bool) -> list[Line]:
    lines = [line for line in finding.lines if line.side == side]
    if verbose or not is_settled(finding):
        return lines
    if finding.cause == "weight-differs":  # the code that reads the weight is right
        return []
    if side == "reference":
        return _to_copy(finding, lines)
    concerned = _reading_the_setting(finding, lines) or [line for line in lines if line.concerned]
    return _not_stock(concerned)[:MAX_CONCERNED] or _not_stock(lines)[:1]


def _to_copy(finding: Finding, ref_lines: list[Line]) -> list[Line]:
    """The reference's best line shows what to write, unless the fix says that or both run it."""
    if finding.setting or finding.fix:
        return []
    shared = {(line.file, line.number) for line in finding.lines if line.side == "candidate"}
    return [line for line in _not_stock(ref_lines)[:1] if (line.file, line.number) not in shared]


def _reading_the_setting(finding: Finding, lines: list[Line]) -> list[Line]:
    if finding.setting is None:
        return []
    field = re.escape(finding.setting[0].rpartition(".")[2])
    return [line for line in lines if re.search(rf"\b{field}\b", line.text)]


def _not_stock(lines: list[Line]) -> list[Line]:
    """A framework's own lines are nothing that a porter can change. They stay if no other does."""
    return [line for line in lines if not is_stock(line.file)] or lines
