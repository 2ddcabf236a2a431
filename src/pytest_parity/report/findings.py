"""A finding's place and cause, as text."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from ..phrases import listed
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
# The places that are named for one mistake: all the others of a model with 12 layers.
REPEATS_LISTED = 11
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)*(?:e[-+]\d+)?")
_INDEX = re.compile(r"(?<=[A-Za-z_][./_])\d+|(?<=[A-Za-z])\d+|\b\d+(?=\.[A-Za-z_])")  # in a path


def grouped(found: Sequence[Finding]) -> list[list[Finding]]:
    """One mistake in every layer gives findings that differ only in their numbers."""
    groups: dict[object, list[Finding]] = {}
    for position, f in enumerate(found):
        texts = (_NUMBER.sub("#", text) for text in (f.candidate or "", f.message))
        # With no cause, only the code that they share shows two faults to be alike.
        key = (*texts, f.cause, f.confirmed, f.source if f.cause == "unknown" else None)
        groups.setdefault(key if f.candidate and f.cause != "error" else position, []).append(f)
    return list(groups.values())


def repeats(group: Sequence[Finding]) -> str:
    """Where else the first of a group is found. It is `the same` only if its figures are too."""
    if len(group) == 1:
        return ""
    same = group[0].cause != "unknown" and len({_INDEX.sub("#", f.message) for f in group}) == 1
    places = listed([name(f.candidate) for f in group[1:]], REPEATS_LISTED)
    return f"{'the same' if same else 'much the same'} in {places}"


def place(group: Sequence[Finding], *, first: bool) -> list[str]:
    """A place inside the models, one fact to a line, and the places that are like it."""
    finding = group[0]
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
    lines += _details(finding, "    " if finding.cause == "error" else hang)
    return lines + wrap("  ", repeats(group), "    ")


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


def details(finding: Finding) -> list[str]:
    return [FRAME.sub(lambda path: words.short_path(path[0]), d) for d in finding.details]


def _details(finding: Finding, indent: str) -> list[str]:
    return [line for detail in details(finding) for line in wrap(indent, detail, indent + "  ")]
