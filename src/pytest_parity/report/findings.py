"""A fault's fix, cause, lines and error, as the terminal and the HTML page both give them."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from ..core.settings import is_metadata
from ..core.thresholds import FACTOR
from ..results import Finding, Line
from . import words
from .cited import cited, is_settled, position
from .faults import Fault, is_uniform
from .words import count, figure, wrap

LABEL = 8  # the width of the column of labels
_HANG = " " * (LABEL + 2)
# These state what was seen, and need no trial.
SEEN = ("error", "structure", "shape", "dtype", "non-finite", "tokenizer", "setting", "incomplete")
# A larger ratio only says that there was no noise.
MAX_RATIO = 1e12
FRAME = re.compile(r'(?<=^  File ")[^"]+')  # the path in a line of a traceback


class Fact(NamedTuple):
    """What stands under one label. Each part begins a line."""

    label: str
    text: str = ""
    code: tuple[Line, ...] = ()
    details: tuple[str, ...] = ()


def facts(fault: Fault, *, verbose: bool = False, in_outputs: str = "") -> list[Fact]:
    """What to change comes first. `in_outputs` says what the fault does to those."""
    finding = fault[0]
    remarks = details(finding)
    if not is_uniform(fault):
        remarks.append(f"this is for {_name(finding.candidate)}; the others are much the same")
    every = [
        Fact("fix", fix(finding) + _in_the_other_layers(fault)),
        Fact("cause", _cause(finding), details=tuple(remarks)),
        Fact("place", _name(finding.candidate) if verbose else ""),
        _in_the_candidate(finding, verbose),
        _in_the_reference(finding, verbose),
        Fact("error", "; ".join(filter(None, [_error(fault, verbose), in_outputs]))),
    ]
    return [fact for fact in every if fact.text or fact.code]


def _in_the_other_layers(fault: Fault) -> str:
    """Where each place has a fix of its own, the first alone would not mend the port."""
    first = fault[0]
    others = {finding.fix for finding in fault} - {first.fix, ""}
    if first.setting or not (first.fix and others):
        return ""
    return f"; and so on in {count(len(others), 'more layer')}"


def block(fault: Fault, *, verbose: bool = False, in_outputs: str = "") -> list[str]:
    """The facts of a fault inside the models, as lines of text."""
    if fault[0].cause == "incomplete":  # which is no fault of its place
        return cause(fault[0]) + _skipped_at(fault[0])
    shown = facts(fault, verbose=verbose, in_outputs=in_outputs)
    width = max((len(position(line)) for fact in shown for line in fact.code), default=0)
    return [line for fact in shown for line in _lines_of(fact, width)]


def _skipped_at(finding: Finding) -> list[str]:
    """The lines that keep a port from calling the next layer, if it has that."""
    width = max((len(position(line)) for line in finding.lines), default=0)
    return _lines_of(Fact("at", code=finding.lines), width)


def _lines_of(fact: Fact, position_width: int) -> list[str]:
    lines = wrap(_HANG, fact.text, _HANG)
    for line in fact.code:
        text = f"{position(line):<{position_width}}  {line.text}"
        lines += wrap(_HANG, text, _HANG + "    ")
    for detail in fact.details:
        lines += wrap(_HANG, detail, _HANG + "  ")
    if lines:
        lines[0] = f"  {fact.label:<{LABEL}}{lines[0].removeprefix(_HANG)}"
    return lines


def fix(finding: Finding) -> str:
    """With how sure it is. A setting is given only once a run with it has agreed."""
    if finding.setting is not None:
        return f"{_change_of_setting(*finding.setting)} (confirmed)"
    if finding.fix:
        return f"{finding.fix} ({'confirmed' if finding.confirmed else 'likely'})"
    return ""


def _change_of_setting(key: str, value: object) -> str:
    if is_metadata(key):
        return f"set {key}={value!r} in the candidate's metadata"
    *tables, field = key.split(".")
    return f"set {field}={value!r} in the candidate's {'.'.join(['config', *tables])}"


def _cause(finding: Finding) -> str:
    fix_says_how_sure = finding.confirmed and bool(fix(finding))
    name = finding.cause if fix_says_how_sure else verdict(finding)
    if not finding.message:
        return name
    joint = "; " if finding.cause == "unknown" else ": "
    return name + joint + finding.message


def _in_the_candidate(finding: Finding, verbose: bool) -> Fact:
    code = cited(finding, "candidate", verbose=verbose)
    # Where its module begins is the next best thing to a line, and it has the file's whole path.
    wants_source = verbose or not code
    source = words.short_path(finding.source or "") if wants_source else ""
    return Fact("at", source, tuple(code))


def _in_the_reference(finding: Finding, verbose: bool) -> Fact:
    code = cited(finding, "reference", verbose=verbose)
    is_mended = is_settled(finding) and bool(fix(finding))
    is_news = finding.reference != finding.candidate and not is_mended
    if finding.reference is None or finding.cause == "error" or not (verbose or is_news):
        return Fact("ref", code=tuple(code))
    return Fact("ref", _name(finding.reference), tuple(code))


def _name(path: str | None) -> str:
    return "(the model's own code)" if path == "" else path or ""


def _error(fault: Fault, verbose: bool) -> str:
    finding = fault[0]
    call = "" if finding.call is None else f"first at call {finding.call}"
    if finding.error is None or not finding.noise:
        return call
    where = " at the first place" if len(fault) > 1 else ""
    size, ratio = figure(finding.error) + where, finding.error / finding.noise
    if not math.isfinite(finding.error):
        parts = [f"not finite{where}"]
    elif ratio <= FACTOR:
        parts = [f"{size}, too little to tell from rounding on these inputs"]
    else:
        times = f"{words.times(ratio)} times" if ratio < MAX_RATIO else "far over"
        parts = [f"{size}, {times} its rounding noise"]
    if finding.inputs_agree and (verbose or not is_settled(finding)):
        parts.append("its inputs agree")
    return "; ".join(filter(None, [*parts, call]))


def cause(finding: Finding, start: str = "  ") -> list[str]:
    """The cause of a difference in an output, which `start` or the lines above have named."""
    text = finding.message
    speaks_for_itself = bool(text) and finding.cause in SEEN
    if finding.cause != "unknown" and not speaks_for_itself:
        text = f"cause{_certainty(finding)} {finding.cause}: {text}".removesuffix(": ")
    lines = wrap(start, text, "    ")
    for detail in details(finding):
        lines += wrap("    ", detail, "      ")
    return lines


def verdict(finding: Finding) -> str:
    """The cause's name, and how sure it is."""
    return finding.cause + _certainty(finding)


def _certainty(finding: Finding) -> str:
    if finding.cause in (*SEEN, "unknown"):
        return ""
    return " (confirmed)" if finding.confirmed else " (likely)"


def details(finding: Finding) -> list[str]:
    return [FRAME.sub(lambda path: words.short_path(path[0]), detail) for detail in finding.details]
