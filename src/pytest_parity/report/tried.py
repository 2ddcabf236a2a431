"""The inputs that `probe` tried, in a few lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ..results import Tried

_VERBS = {
    "agrees": "agrees on",
    "differs": "differs on",
    "refused": "the reference refuses",
    "out of memory": "out of memory on",
    "too large": "too large to try:",
}
_LENGTH = re.compile(r"([\d,]+) (\w[\w ]*?)s?((?: on axis \d)?)( \(.*\))?")


def tried_summary(tried: Sequence[Tried]) -> Iterator[str]:
    for outcome, verb in _VERBS.items():
        if inputs := [*dict.fromkeys(each.input for each in tried if each.outcome == outcome)]:
            yield f"{verb} {'; '.join(_folded(inputs))}"


def _folded(inputs: list[str]) -> list[str]:
    """Those that are only a length come together, as `1, 2, 9, 16 tokens`."""
    others, lengths = [], dict[str, list[int]]()
    for text in inputs:
        found = _LENGTH.fullmatch(text)
        if found and found[2] != "row" and "pixel" not in text:
            lengths.setdefault(f"{found[2]}s{found[3]}", []).append(int(found[1].replace(",", "")))
        else:
            others.append(text)
    return others + [f"{', '.join(map(str, sorted(n)))} {unit}" for unit, n in lengths.items()]
