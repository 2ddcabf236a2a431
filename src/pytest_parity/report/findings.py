"""A finding's place and cause, as text."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from typing import Any

from ..backends.recording import is_stock
from ..core.settings import is_metadata
from ..phrases import listed
from ..results import Finding, Line
from ..verdict.causes import OF_WEIGHTS
from . import words
from .words import figure, wrap

LABEL = 21
# These state what was seen, and need no trial.
SEEN = ("error", "structure", "shape", "dtype", "non-finite", "tokenizer", "setting", "incomplete")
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
    groups: dict[int, list[Finding]] = {}
    leaders: dict[object, int] = {}
    for position, f in enumerate(found):
        texts = (_NUMBER.sub("#", text) for text in (f.candidate or "", f.message))
        # With no cause, only the code that they share shows two faults to be alike.
        key: object = (*texts, f.cause, f.confirmed, f.source if f.cause == "unknown" else None)
        keys = [key] * bool(f.candidate and f.cause != "error")
        # Whatever their words, these are mended in one place. A weight is not mended in the code.
        side = "reference" if f.cause == "missing-op" else "candidate"
        first = [line for line in f.lines if line.side == side and not is_stock(line.file)][:1]
        keys += [(f.cause, *first)] * bool(first and f.cause not in OF_WEIGHTS)
        keys += [repr(f.setting)] * bool(f.setting)
        leader = next((leaders[each] for each in keys if each in leaders), position)
        leaders.update(dict.fromkeys(keys, leader))
        groups.setdefault(leader, []).append(f)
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
    if finding.cause == "incomplete":  # which is no fault of its place
        return cause(finding)
    call = "" if finding.call is None else f", first at call {finding.call}"
    located = finding.candidate is not None or finding.reference is not None
    facts = {
        f"{'first' if first else 'next'} faulty place": located and name(finding.candidate) + call,
        "source": finding.source and words.short_path(finding.source),
        "reference": located and finding.cause != "error" and name(finding.reference),
        "error": _error(finding),
    }
    hang = " " * (LABEL + 2)

    def labelled(texts: dict[str, Any]) -> list[str]:
        shown = ((f"  {label:<{LABEL}}", text) for label, text in texts.items() if text)
        return [line for start, text in shown for line in wrap(start, text, hang)]

    lines = (
        labelled(facts) + _code(finding.lines) + labelled({_label(finding): _named_cause(finding)})
    )
    lines += _details(finding, "    " if finding.cause == "error" else hang)
    return lines + labelled({"fix": fix(finding)}) + wrap("  ", repeats(group), "    ")


def _code(lines: Sequence[Line]) -> list[str]:
    width = max((len(position(line)) for line in lines), default=0)
    labels = {line.side: line.side for line in lines}
    shown = ["  the code parts at"] if lines else []
    for line in lines:
        start = f"    {labels.pop(line.side, ''):<11}{position(line):<{width}}  "
        shown += wrap(start, line.text or " ", " " * min(len(start) + 2, words.WIDTH // 2))
    return shown


def position(line: Line) -> str:
    return words.printable(f"{os.path.basename(line.file)}:{line.number}")


def fix(finding: Finding) -> str:
    if finding.setting is None:
        return ""
    if is_metadata(finding.setting[0]):
        return f"set {finding.setting[0]}={finding.setting[1]!r} in the candidate's metadata"
    *path, field = finding.setting[0].split(".")
    return f"set {field}={finding.setting[1]!r} in the candidate's {'.'.join(['config', *path])}"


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
