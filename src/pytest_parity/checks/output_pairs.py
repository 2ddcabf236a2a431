"""Which output of one model is which of another's: by name, and else by value."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..backends.conventions import Route, Routes
from ..core.names import affinity, words
from ..core.relative_error import relative_error
from ..core.tensors import Tensor
from ..core.thresholds import RELATED
from ..inputs.slots import moves

Outputs = Mapping[str, Tensor]


class _Way(NamedTuple):
    error: float
    ref: Route
    cand: Route


def pair_outputs(
    ref: Outputs, cand: Outputs, same_task: bool, spare: set[str], by_shape: bool
) -> tuple[Routes, Routes]:
    """Each side's routes to the shared names. A side's first output is its main one.

    A wrong output is like nothing, so where names or places suggest a pair, values do not undo it.
    With `by_shape`, two that are left over are a pair if they alone fit each other.
    """
    ways = {(a, b): min(_ways(a, ref[a], b, cand[b]), default=None) for a in ref for b in cand}
    main = next(iter(ref), ""), next(iter(cand), "")
    named = [(name, name) for name in ref if name in cand and not name.isdigit()]
    chosen = [each for each in named if same_task or each[0] != "logits"]
    ranked = [pair for _, pair in sorted((way.error, p) for p, way in ways.items() if way)]
    alike = {pair: affinity(*map(words, pair)) for pair in ranked if spare.isdisjoint(pair)}
    for (a, b), score in alike.items() if same_task else ():
        rivals = (other for (x, y), other in alike.items() if (x == a) != (y == b))
        chosen += [(a, b)] * (score > max(rivals, default=0))
    chosen += [pair for pair in ranked if (way := ways[pair]) and way.error < RELATED / 2]
    if same_task and ref and cand:
        chosen += [main] * (main in ranked)
        chosen += [
            pair for pair in alike if any(n == m or _is_nameless(n) for n, m in zip(pair, main))
        ]
        chosen += [main] * (not chosen)
    routes: tuple[Routes, Routes] = {}, {}

    def is_free(pair: tuple[str, str]) -> bool:
        return all(name not in (r[0] for r in own.values()) for name, own in zip(pair, routes))

    def take(a: str, b: str) -> None:
        way, name = ways[a, b] or _Way(math.inf, Route(a), Route(b)), a or b or "output"
        routes[0][name], routes[1][name] = way.ref, way.cand

    for pair in chosen:
        if is_free(pair):
            take(*pair)
    left_over = list(filter(is_free, alike))
    if by_shape and same_task and len(left_over) == 1:
        take(*left_over[0])
    return routes


def _is_nameless(name: str) -> bool:
    return words(name) <= {"output", "out", "onnx"}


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
