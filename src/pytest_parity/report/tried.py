"""The inputs that `probe` tried, in a few lines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..results import Tried

_VERBS = {
    "agrees": "agrees on",
    "differs": "differs on",
    "refused": "the reference refuses",
    "out of memory": "out of memory on",
    "too large": "too large to try:",
}


def tried_summary(tried: Sequence[Tried]) -> Iterator[str]:
    for outcome, verb in _VERBS.items():
        if inputs := [trial for trial in tried if trial.outcome == outcome]:
            yield f"{verb} {'; '.join(_folded(inputs))}"


def _folded(inputs: list[Tried]) -> list[str]:
    """Those that are only a length come together, as `1, 2, 9, 16 tokens`."""
    others = dict.fromkeys(trial.input for trial in inputs if trial.length is None)
    lengths: dict[str, set[int]] = {}
    for trial in inputs:
        if trial.length is not None:
            lengths.setdefault(trial.unit, set()).add(trial.length)
    folded = (f"{', '.join(map(str, sorted(sizes)))} {unit}" for unit, sizes in lengths.items())
    return [*others, *folded]
