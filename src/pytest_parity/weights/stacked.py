"""Weights that one side stacks in one tensor and the other keeps apart, as experts' are."""

from __future__ import annotations

from dataclasses import replace

from ..core.names import families
from ..formats.checkpoint import Entry

# A slice may fuse several of the other side's weights: gate and up, or Q, K and V.
MAX_FUSED = 3


def unstacked(entries: list[Entry], others: list[Entry]) -> dict[Entry, list[Entry]]:
    """The slices of each tensor that has the size of a numbered family of the `others`."""
    sizes = {other.name: other.size for other in others if not other.part}
    shapes = {
        (len(family), len(family) * sizes[family[0]] * fused)
        for kinds in families(sizes)
        for family in kinds
        for fused in range(1, MAX_FUSED + 1)
    }
    return {
        entry: [_slice(entry, index) for index in range(entry.shape[0])]
        for entry in entries
        if len(entry.shape) > 1 and not entry.part and (entry.shape[0], entry.size) in shapes
    }


def _slice(entry: Entry, index: int) -> Entry:
    """Its name ends in its index, so the checks on numbered names see exchanged slices."""
    size, span = entry.size // entry.shape[0], entry.load_span
    part = replace(entry, name=f"{entry.name}.{index}", shape=entry.shape[1:], storage=None)
    if span is None:
        return replace(part, load=lambda: entry.load()[index])
    return replace(
        part,
        load=lambda: span(index * size, (index + 1) * size).reshape(part.shape),
        load_span=lambda start, stop: span(index * size + start, index * size + stop),
    )
