"""Which findings are one mistake, and where each mistake is."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ..backends.recording import is_stock
from ..phrases import count
from ..results import Finding, Line
from ..verdict.causes import OF_WEIGHTS
from .patterns import folded
from .words import joined

Fault = list[Finding]  # those of one mistake, in the order of execution

PATTERNS_SHOWN = 6
# The message of these gives both sides' values, so it tells the mistake wherever that was made.
_TOLD_BY_MESSAGE = ("norm-epsilon", "activation", "rope")
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)*(?:e[-+]\d+)?")
_INDEX = re.compile(r"(?<=[A-Za-z_][./_])\d+|(?<=[A-Za-z])\d+|\b\d+(?=\.[A-Za-z_])")  # in a path
_POSITION = re.compile(r" \([^\s()]+:\d+\)")  # as " (port.py:39)"


def grouped(findings: Sequence[Finding]) -> list[Fault]:
    """One mistake in every layer gives many findings. Those that share a trait form a fault."""
    leaders = list(range(len(findings)))  # for each finding, an earlier one of its fault, or itself

    def leader_of(index: int) -> int:
        while leaders[index] != index:
            index = leaders[index]
        return index

    first_with: dict[object, int] = {}
    for index, finding in enumerate(findings):
        for trait in _traits(finding):
            earlier, later = sorted(map(leader_of, (first_with.setdefault(trait, index), index)))
            leaders[later] = earlier

    faults: dict[int, Fault] = {}
    for index, finding in enumerate(findings):
        faults.setdefault(leader_of(index), []).append(finding)
    return list(faults.values())


def _traits(finding: Finding) -> Iterator[object]:
    if finding.candidate and finding.cause != "error":
        path, message = _NUMBER.sub("#", finding.candidate), _NUMBER.sub("#", finding.message)
        # With no cause, only the code that they share shows two faults to be alike.
        source = finding.source if finding.cause == "unknown" else None
        yield "words", path, message, finding.cause, finding.confirmed, source
    if finding.cause in _TOLD_BY_MESSAGE and finding.message:
        yield "message", finding.cause, _POSITION.sub("", finding.message)
    if line := _line_to_mend(finding):
        yield "line", finding.cause, line.file, line.number
    if finding.setting:
        yield "setting", repr(finding.setting)
    if finding.fix:
        yield "fix", finding.cause, finding.fix


def _line_to_mend(finding: Finding) -> Line | None:
    """The first that is not a framework's own. A weight is not mended in the code."""
    if finding.cause in OF_WEIGHTS:
        return None
    side = "reference" if finding.cause == "missing-op" else "candidate"
    lines = (line for line in finding.lines if line.side == side)
    return next((line for line in lines if not is_stock(line.file)), None)


def is_uniform(fault: Fault) -> bool:
    """Whether what is said of its first place holds for the others, figures and all."""
    first = fault[0]
    if len(fault) == 1 or first.setting:
        return True
    messages = {_INDEX.sub("#", _POSITION.sub("", finding.message)) for finding in fault}
    return first.cause != "unknown" and len(messages) == 1


def places(findings: Sequence[Finding], most: int | None = PATTERNS_SHOWN) -> str:
    """The candidate's, as patterns. Empty if none of these has a place."""
    paths = [finding.candidate for finding in findings if finding.candidate is not None]
    patterns = [pattern or "the model's own code" for pattern in folded(paths)]
    if most is not None and len(patterns) > most:
        return f"{', '.join(patterns[:most])} and more, {count(len(set(paths)), 'place')} in all"
    return joined(patterns)
