"""A side that was run elsewhere, and may have stored its output in a layout of its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ... import backends
from ...backends.protocol import Capability
from ...core.alignment import Alignment, alignments
from ...core.relative_error import relative_error
from ...core.tensors import Tensor
from ...sides.side import Side, leaving_no_trace
from ..compare import Criteria
from ..judging.end_to_end import attempted
from .wrapped import Wrapped


@contextmanager
def in_one_layout(reference: Side, candidate: Side, criteria: Criteria) -> Iterator[Wrapped]:
    candidate = _laid_out_like(candidate, reference)
    reference = _laid_out_like(reference, candidate)
    yield Wrapped((reference, candidate))


def _laid_out_like(side: Side, other: Side) -> Side:
    if Capability.RERUN in side.can:
        return side
    with leaving_no_trace(side, other):
        output, _ = attempted(side)
        other_output, _ = attempted(other)
    if not (backends.is_tensor(output) and backends.is_tensor(other_output)):
        return side
    wanted = backends.export(other_output)
    ways = [way for way in alignments(wanted.shape, output.shape) if not way.crops]
    if wanted.shape == output.shape or not ways:
        return side

    def laid_out(way: Alignment, values: Any) -> Any:
        return way.of_cand(values).reshape(wanted.shape)

    def error_of(way: Alignment) -> float:
        return relative_error(wanted, Tensor.of(laid_out(way, output))).whole

    best = min(ways, key=error_of)
    return side.seen_through(lambda values: laid_out(best, values))
