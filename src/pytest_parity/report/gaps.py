"""What was not judged, as text, with the flag that would let each pass."""

from __future__ import annotations

from collections.abc import Sequence

from ..phrases import listed
from ..verdict.gaps import Gap
from .words import count, printable, wrap

# Of more than this, only the flags are given.
IN_FULL = 6
BRIEFLY = 3
_HANG = " " * 15


def doubt(gaps: Sequence[Gap]) -> str:
    """The first line, where no difference was found and some of these are open."""
    first, *rest = _open(gaps)
    more = f" (the first of {len(rest) + 1} gaps)" if rest else ""
    return f"no difference was found, but {printable(first.message)}{more}"


def section(gaps: Sequence[Gap], in_python: bool) -> list[str]:
    """The open gaps, and the accepted ones."""
    lines, unjudged = [], _open(gaps)
    for gap in unjudged[:IN_FULL]:
        lines += ["", *_labelled("not judged", gap.message), *_labelled("to judge it", gap.remedy)]
        lines += _flag(gap.name, in_python)
    if rest := unjudged[IN_FULL:]:
        lines += ["", f"  ... and {count(len(rest), 'more gap')}, which these would let pass:"]
        lines += [f"{_HANG}--accept {gap.name}" for gap in rest]
    for gap in gaps:
        if gap.state == "accepted":
            lines += ["", *_labelled("accepted", f"{gap.name}: {gap.message}")]
    return lines


def if_intended(names: Sequence[str], in_python: bool) -> list[str]:
    """The flags that would let these known differences pass."""
    flags = [line for name in names for line in _flag(name, in_python, "if intended")]
    return ["", *flags] if flags else []


def beside_a_fault(gaps: Sequence[Gap]) -> list[str]:
    """They get no flag and no remedy, since the fault is to be mended first."""
    return [gap.message for gap in gaps if gap.state == "caveat"]


def briefly(gaps: Sequence[Gap]) -> list[str]:
    """The first few of those, for `parity diff`, which says them under each pair."""
    caveats = beside_a_fault(gaps)
    if len(caveats) > BRIEFLY:
        return [*caveats[:BRIEFLY], f"and {count(len(caveats) - BRIEFLY, 'more gap')}"]
    return caveats


def _open(gaps: Sequence[Gap]) -> list[Gap]:
    """One for each name, since both sides may have the same gap."""
    by_name: dict[str, Gap] = {}
    for gap in gaps:
        if gap.state == "open":
            by_name.setdefault(gap.name, gap)
    return list(by_name.values())


def _labelled(label: str, text: str) -> list[str]:
    return wrap(f"  {label:<13}", text, _HANG)


def _flag(name: str, in_python: bool, label: str = "to allow it") -> list[str]:
    """Never wrapped, so that it can be copied."""
    lines = [f"  {label:<13}--accept {name}"]
    if in_python:
        lines.append(f'{_HANG}or in Python, accept="{name}"')
    return lines


def with_accepted(gaps: Sequence[Gap]) -> str:
    """The end of a line that tells of a pass. It is empty if nothing was accepted."""
    names = dict.fromkeys(gap.name for gap in gaps if gap.state == "accepted")
    return f", with {printable(listed(list(names)))} accepted" if names else ""
