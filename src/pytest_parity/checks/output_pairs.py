"""Which output of one model is which of another's: by name, and else by value."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..backends.conventions import Route, Routes
from ..core.relative_error import relative_error
from ..core.tensors import Tensor
from ..core.thresholds import RELATED
from ..inputs.slots import moves

Outputs = Mapping[str, Tensor]


class _Way(NamedTuple):
    error: float
    ref: Route
    cand: Route


def pair_outputs(ref: Outputs, cand: Outputs, same_task: bool) -> tuple[Routes, Routes]:
    """Each side's routes to the shared names. A side's first output is its main one.

    A wrong output is like nothing, so namesakes and main outputs pair whatever their values.
    """
    ways = {(a, b): min(_ways(a, ref[a], b, cand[b]), default=None) for a in ref for b in cand}
    main = next(iter(ref), ""), next(iter(cand), "")
    named = [(name, name) for name in ref if name in cand and not name.isdigit()]
    chosen = [each for each in named if same_task or each[0] != "logits"]
    ranked = sorted((way.error, pair) for pair, way in ways.items() if way)
    chosen += [pair for error, pair in ranked if error < RELATED / 2]
    if same_task:
        chosen += [main] if ways.get(main) else []
        chosen += [(a, b) for _, (a, b) in ranked if a == main[0] or b == main[1] or a == b]
        chosen += [(a, b) for a in ref for b in cand if len(ref) == len(cand) == 1 and a == b]
    routes: tuple[Routes, Routes] = {}, {}
    for a, b in chosen:
        if a not in (r[0] for r in routes[0].values()) and b not in (
            r[0] for r in routes[1].values()
        ):
            way, name = ways[a, b] or _Way(math.inf, Route(a), Route(b)), a or b or "output"
            routes[0][name], routes[1][name] = way.ref, way.cand
    return routes


def _ways(a: str, ref: Tensor, b: str, cand: Tensor) -> Iterator[_Way]:
    """With equal shapes there is one way, so that a transposed square stays a fault."""
    dropped = [_unit_axes(own.shape, other.shape) for own, other in ((ref, cand), (cand, ref))]
    first, second = (t.values().squeeze(axes) for t, axes in zip((ref, cand), dropped))
    for order in moves(second.ndim) if first.ndim == second.ndim and first.size else ():
        plain = order == tuple(range(second.ndim))
        if second.transpose(order).shape == first.shape and (plain or first.shape != second.shape):
            error = relative_error(Tensor.of(first), Tensor.of(second.transpose(order))).whole
            yield _Way(
                error, Route(a, (), dropped[0]), Route(b, () if plain else order, dropped[1])
            )


def _unit_axes(own: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
    """Those that one side keeps after pooling, and the other does not."""
    units = [axis for axis, size in enumerate(own) if size == 1 and axis]
    return tuple(units[::-1][: max(0, len(own) - len(other))])
