"""A finding's place and cause, as text."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Sequence

from ..backends.recording import is_stock
from ..core.settings import is_metadata
from ..core.thresholds import FACTOR
from ..phrases import listed
from ..results import Finding, Line
from ..verdict.causes import OF_WEIGHTS
from . import words
from .words import figure, wrap

LABEL = 21  # the width of the column of labels
_HANG = " " * (LABEL + 2)
# These state what was seen, and need no trial.
SEEN = ("error", "structure", "shape", "dtype", "non-finite", "tokenizer", "setting", "incomplete")
# A larger ratio only says that there was no noise.
MAX_RATIO = 1e12
FRAME = re.compile(r'(?<=^  File ")[^"]+')  # the path in a line of a traceback
# The places that are named for one mistake: all the others of a model with 12 layers.
REPEATS_LISTED = 11
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)*(?:e[-+]\d+)?")
_INDEX = re.compile(r"(?<=[A-Za-z_][./_])\d+|(?<=[A-Za-z])\d+|\b\d+(?=\.[A-Za-z_])")  # in a path


def grouped(findings: Sequence[Finding]) -> list[list[Finding]]:
    """One mistake in every layer gives many findings. Those that share a trait form a group."""
    groups: list[list[Finding]] = []
    by_trait: dict[object, list[Finding]] = {}
    for finding in findings:
        traits = list(_traits(finding))
        group = next((by_trait[trait] for trait in traits if trait in by_trait), [])
        if not group:
            groups.append(group)
        group.append(finding)
        by_trait.update(dict.fromkeys(traits, group))
    return groups


def _traits(finding: Finding) -> Iterator[object]:
    """Its words without their numbers, the line that mends it, and the setting that does."""
    if finding.candidate and finding.cause != "error":
        path, message = _NUMBER.sub("#", finding.candidate), _NUMBER.sub("#", finding.message)
        # With no cause, only the code that they share shows two faults to be alike.
        source = finding.source if finding.cause == "unknown" else None
        yield path, message, finding.cause, finding.confirmed, source
    if line := _line_to_mend(finding):
        yield finding.cause, line
    if finding.setting:
        yield repr(finding.setting)


def _line_to_mend(finding: Finding) -> Line | None:
    """The first that is not a framework's own. A weight is not mended in the code."""
    if finding.cause in OF_WEIGHTS:
        return None
    side = "reference" if finding.cause == "missing-op" else "candidate"
    lines = (line for line in finding.lines if line.side == side)
    return next((line for line in lines if not is_stock(line.file)), None)


def repeats(group: Sequence[Finding]) -> str:
    """Where else the first of a group is found. It is `the same` only if its figures are too."""
    first, *others = group
    if not others:
        return ""
    places = listed([name(finding.candidate) for finding in others], REPEATS_LISTED)
    messages = {_INDEX.sub("#", finding.message) for finding in group}
    if first.cause != "unknown" and len(messages) == 1:
        return f"the same in {places}"
    return f"much the same in {places}"


def place(group: Sequence[Finding], *, first: bool) -> list[str]:
    """A place inside the models, one fact to a line, and the places that are like it."""
    finding = group[0]
    if finding.cause == "incomplete":  # which is no fault of its place
        return cause(finding)
    return [
        *_whereabouts(finding, "first faulty place" if first else "next faulty place"),
        *_labelled("error", _error(finding)),
        *_code(finding.lines),
        *_labelled(_label(finding), _named_cause(finding)),
        *_details(finding, "    " if finding.cause == "error" else _HANG),
        *_labelled("fix", fix(finding)),
        *wrap("  ", repeats(group), "    "),
    ]


def _whereabouts(finding: Finding, label: str) -> Iterator[str]:
    is_located = finding.candidate is not None or finding.reference is not None
    if is_located:
        call = "" if finding.call is None else f", first at call {finding.call}"
        yield from _labelled(label, name(finding.candidate) + call)
    if finding.source:
        yield from _labelled("source", words.short_path(finding.source))
    if is_located and finding.cause != "error":
        yield from _labelled("reference", name(finding.reference))


def _labelled(label: str, text: str) -> list[str]:
    """No line at all, if there is no text."""
    return wrap(f"  {label:<{LABEL}}", text, _HANG)


def _code(lines: Sequence[Line]) -> list[str]:
    """Each side is named beside its first line only."""
    if not lines:
        return []
    width = max(len(position(line)) for line in lines)
    shown = ["  the code parts at"]
    named_sides = set()
    for line in lines:
        label = "" if line.side in named_sides else line.side
        named_sides.add(line.side)
        start = f"    {label:<11}{position(line):<{width}}  "
        hang = " " * min(len(start) + 2, words.WIDTH // 2)
        shown += wrap(start, line.text or " ", hang)
    return shown


def position(line: Line) -> str:
    return words.printable(f"{os.path.basename(line.file)}:{line.number}")


def fix(finding: Finding) -> str:
    if finding.setting is None:
        return ""
    key, value = finding.setting
    if is_metadata(key):
        return f"set {key}={value!r} in the candidate's metadata"
    *tables, field = key.split(".")
    return f"set {field}={value!r} in the candidate's {'.'.join(['config', *tables])}"


def cause(finding: Finding, start: str = "  ") -> list[str]:
    """The cause of a difference in an output, which `start` or the lines above have named."""
    text = finding.message
    speaks_for_itself = bool(text) and finding.cause in SEEN
    if finding.cause != "unknown" and not speaks_for_itself:
        text = f"{_label(finding)} {_named_cause(finding)}"
    return wrap(start, text, "    ") + _details(finding, "    ")


def verdict(finding: Finding) -> str:
    """The cause's name, and how sure it is."""
    return finding.cause + _certainty(finding)


def name(path: str | None) -> str:
    if path is None:
        return "(none)"
    return path or "(the model's own code)"


def _error(finding: Finding) -> str:
    if finding.error is None or not finding.noise:
        return ""
    ratio = finding.error / finding.noise
    if not math.isfinite(finding.error):
        size = "not finite"
    elif ratio <= FACTOR:
        return f"{figure(finding.error)}, too little to tell from rounding on these inputs"
    else:
        times = f"{words.times(ratio)} times" if ratio < MAX_RATIO else "far over"
        size = f"{figure(finding.error)}, {times} its rounding noise"
    return f"{size}; its inputs agree" if finding.inputs_agree else size


def _certainty(finding: Finding) -> str:
    if finding.cause in (*SEEN, "unknown"):
        return ""
    return " (confirmed)" if finding.confirmed else " (likely)"


def _label(finding: Finding) -> str:
    return f"cause{_certainty(finding)}"


def _named_cause(finding: Finding) -> str:
    if not finding.message:
        return finding.cause
    joint = "; " if finding.cause == "unknown" else ": "
    return finding.cause + joint + finding.message


def details(finding: Finding) -> list[str]:
    return [FRAME.sub(lambda path: words.short_path(path[0]), detail) for detail in finding.details]


def _details(finding: Finding, indent: str) -> list[str]:
    return [line for detail in details(finding) for line in wrap(indent, detail, indent + "  ")]
