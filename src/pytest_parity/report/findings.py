"""A finding's place and cause, as text."""

from __future__ import annotations

import math
import re

from ..results import Finding
from . import words
from .words import figure, wrap

LABEL = 21
# These state what was seen, and need no trial.
SEEN = ("error", "structure", "shape", "dtype", "non-finite")
# Correct layers come to several times their noise.
WITHIN_NOISE = 8
# A larger ratio only says that there was no noise.
MAX_RATIO = 1e12
FRAME = re.compile(r'(?<=^  File ")[^"]+')  # the path in a line of a traceback


def place(finding: Finding, *, first: bool) -> list[str]:
    """A place inside the models: one fact to a line."""
    call = "" if finding.call is None else f", first at call {finding.call}"
    located = finding.candidate is not None or finding.reference is not None
    facts = {
        f"{'first' if first else 'next'} faulty place": located and name(finding.candidate) + call,
        "source": finding.source and words.short_path(finding.source),
        "reference": located and finding.cause != "error" and name(finding.reference),
        "error": _error(finding),
        _label(finding): _named_cause(finding),
    }
    hang = " " * (LABEL + 2)
    lines = [
        line
        for label, text in facts.items()
        if text
        for line in wrap(f"  {label:<{LABEL}}", text, hang)
    ]
    return lines + _details(finding, "    " if finding.cause == "error" else hang)


def cause(finding: Finding, start: str = "  ") -> list[str]:
    """The cause of a difference in an output, which `start` or the lines above have named."""
    text = finding.message
    if finding.cause != "unknown" and not (text and finding.cause in SEEN):
        text = f"{_label(finding)} {_named_cause(finding)}"
    return wrap(start, text, "    ") + _details(finding, "    ")


def verdict(finding: Finding) -> str:
    """The cause's name, and how sure it is."""
    return finding.cause + _certainty(finding)


def name(path: str | None) -> str:
    return "(none)" if path is None else path or "(the model's own code)"


def _error(finding: Finding) -> str:
    if finding.error is None or not finding.noise:
        return ""
    ratio = finding.error / finding.noise
    if not math.isfinite(finding.error):
        size = "not finite"
    elif ratio <= WITHIN_NOISE:
        return f"{figure(finding.error)}, too little to tell from rounding on these inputs"
    else:
        times = f"{words.times(ratio)} times" if ratio < MAX_RATIO else "far over"
        size = f"{figure(finding.error)}, {times} its rounding noise"
    return size + "; its inputs agree" * finding.inputs_agree


def _certainty(finding: Finding) -> str:
    if finding.cause in (*SEEN, "unknown"):
        return ""
    return " (confirmed)" if finding.confirmed else " (likely)"


def _label(finding: Finding) -> str:
    return f"cause{_certainty(finding)}"


def _named_cause(finding: Finding) -> str:
    joint = "; " if finding.cause == "unknown" else ": "
    return finding.cause + (joint + finding.message) * bool(finding.message)


def _details(finding: Finding, indent: str) -> list[str]:
    details = (FRAME.sub(lambda path: words.short_path(path[0]), d) for d in finding.details)
    return [line for detail in details for line in wrap(indent, detail, indent + "  ")]
