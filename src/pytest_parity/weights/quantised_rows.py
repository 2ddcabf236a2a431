"""Finds, row by row, which weights of the reference a quantised model holds rounded.

Rows are what a quantiser works on, and they outlast fusing, splitting, stacking and a change of
their order. A pairing decides nothing: each row is then held to its own quantiser's error.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..backends.protocol import Model, Offloaded
from ..core.modules import STORED_AS, Layer, Weight
from ..core.tensors import HALF, Array, Tensor, kind_of
from ..core.thresholds import (
    CALIBRATED,
    CHANCE_DEVIATIONS,
    OTHER_QUANTISER,
    ROUNDED,
    SAME_QUANTISER,
    SAME_ROW,
    SINGLE,
)

# The columns by which rows are paired.
SKETCH = 64
# The rows that tell whether a weight was transposed.
PROBES = 5
# Each run of rows takes a search. A head's interleaved channels, or a stack's experts, are runs.
MAX_RUNS = 1024
# Rows that are quantised again: this many evenly spaced, and as many of the most suspect.
REQUANTISED = 32
# The values whose order is looked at. A change of 0.3% puts some out of order, even in Q2_K.
ORDERED = 1 << 18


@dataclass(eq=False)
class Quantised:
    """A matrix of the candidate, and what is known of its rows."""

    weight: Weight
    layer: Layer
    sketch: Array
    vouched: Array  # for each row: it is zero, or a rounding of one of the reference's
    source: str | None = None  # the reference's weight that it comes nearest
    exact: bool = True  # quantising those rows again gives the same values
    holders: list[str] = field(default_factory=list)  # the reference's layers that it rounds

    @cached_property
    def _sizes(self) -> Array:
        return np.asarray(np.square(self.sketch).sum(axis=1))

    def gaps(self, rows: Array) -> Array:
        """The squared distance from each of these sketches to each of its own."""
        return np.asarray(self._sizes - 2 * rows @ self.sketch.T + np.square(rows).sum(1)[:, None])

    def is_like(self, layer: Layer) -> bool:
        """Two of a tied pair may be quantised apart, so a table is taken for a table."""
        return (self.layer.kind == "embedding") == (layer.kind == "embedding")

    @property
    def calibrated(self) -> bool:
        """Its quantiser weighed each channel by sample inputs, which are not at hand."""
        return bool(self.layer.settings.get("calibrated"))

    @property
    def kind(self) -> str:
        return str(self.layer.settings[STORED_AS])


class _SharedRows(NamedTuple):
    """Rows that a weight of the reference shares with a quantised matrix, by their numbers."""

    matrix: Quantised
    in_ref: Array
    in_cand: Array


class Roundings:
    def __init__(self, reference: Model, candidate: Model) -> None:
        self._ref, self._cand = reference, candidate
        self.quantised: list[Quantised] = []
        self._by_width: dict[int, list[Quantised]] = defaultdict(list)
        for layer, weight in _matrices_of(candidate):
            if STORED_AS in layer.settings:
                rows = _rows(candidate.read(weight.name).values(), layer)
                is_zero = ~np.asarray(rows.any(axis=1))
                matrix = Quantised(weight, layer, _sketch(rows), vouched=is_zero)
                self.quantised.append(matrix)
                self._by_width[rows.shape[1]].append(matrix)

    def __iter__(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each weight of the reference that has a rounding: its name, its values and those."""
        for layer, weight in _matrices_of(self._ref):
            try:
                original = self._ref.read(weight.name)
            except Offloaded:
                continue
            if kind_of(original.dtype) != "float":
                continue
            rounded = self._rounded(weight.name, layer, original.values())
            if layer.kind == "embedding":  # a head may be its transpose, and have no name
                self._rounded(weight.name, replace(layer, kind="dense"), original.values())
            if rounded is not None:
                yield weight.name, original, Tensor.of(rounded)
        self._reject_the_inexact()

    def _reject_the_inexact(self) -> None:
        """Where the quantiser is known to be the one at hand, other values had another source."""
        reproduced = {matrix.kind for matrix in self.quantised if matrix.holders and matrix.exact}
        for matrix in self.quantised:
            if matrix.exact or matrix.calibrated:
                continue
            if matrix.kind in reproduced or matrix.layer.settings.get("fixed_quantiser"):
                matrix.vouched[:] = False

    def _rounded(self, name: str, layer: Layer, values: Array) -> Array | None:
        """`values` with each row that the candidate holds rounded in its place, if it holds any."""
        turn = min((_as_stored, _transposed), key=lambda way: self._distance(way(values), layer))
        rows = _rows(turn(values), layer)
        rounded = None
        for shared in _shared_rows(_sketch(rows), self._by_width[rows.shape[1]], layer):
            matrix = shared.matrix
            if 2 * len(shared.in_cand) > len(matrix.vouched):
                matrix.source = name
            held = self._vouch_for(shared, rows[shared.in_ref])
            if held is not None:
                matrix.holders.append(layer.path)
                if rounded is None:
                    rounded = rows.copy()
                rounded[shared.in_ref] = held
        return None if rounded is None else turn(rounded.reshape(turn(values).shape))

    def _vouch_for(self, shared: _SharedRows, rows: Array) -> Array | None:
        """The candidate's values of these rows of the reference, if they are a rounding of them."""
        matrix = shared.matrix
        held = _rows(self._cand.read(matrix.weight.name).values(), matrix.layer)[shared.in_cand]
        quantise = partial(self._cand.quantise, matrix.weight.name)
        if not _is_rounding(rows, held, quantise, CALIBRATED if matrix.calibrated else ROUNDED):
            return None
        is_reproduced = not matrix.calibrated and _is_reproduced(rows, held, quantise)
        if not is_reproduced:
            matrix.exact = False
        block = matrix.layer.settings.get("keeps_order_within")
        if is_reproduced or not block or _keeps_order(rows, held, block):
            matrix.vouched[shared.in_cand] = True
        return held

    def _distance(self, values: Array, layer: Layer) -> tuple[bool, float]:
        """From a few of these rows to the nearest matrix. One of a like layer comes first."""
        rows = values.reshape(len(values), -1) if layer.kind == "conv" else values
        step = max(rows.shape[-2] // PROBES, 1)
        probes = _sketch(_rows(rows[..., ::step, :], layer)[:PROBES])
        sizes = np.square(probes).sum(axis=1) + np.finfo(np.float32).tiny
        distances = [(True, math.inf)]
        for matrix in self._by_width[rows.shape[-1]]:
            gap = float(np.quantile(matrix.gaps(probes).min(axis=1) / sizes, 0.25))
            is_doubtful = gap > SAME_ROW or not matrix.is_like(layer)
            distances.append((is_doubtful, gap))
        return min(distances)


def _shared_rows(sketch: Array, offered: list[Quantised], layer: Layer) -> list[_SharedRows]:
    """For each matrix that has some of these rows. The largest rows are looked for first."""
    sizes = np.square(sketch).sum(axis=1)
    waiting = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    runs: dict[Quantised, list[_SharedRows]] = defaultdict(list)
    # The rows of a table are tokens, so no other order of them is the same table.
    for _ in range(1 if layer.kind == "embedding" else MAX_RUNS):
        if not waiting.size:
            break
        run = _next_run(sketch, sizes, waiting, list(runs), layer)
        if run is None:
            run = _next_run(sketch, sizes, waiting, offered, layer)
        if run is None:
            break
        runs[run.matrix].append(run)
        waiting = waiting[~np.isin(waiting, run.in_ref)]
    return [_joined(matrix, its_runs) for matrix, its_runs in runs.items()]


def _joined(matrix: Quantised, runs: list[_SharedRows]) -> _SharedRows:
    in_ref = np.concatenate([run.in_ref for run in runs])
    in_cand = np.concatenate([run.in_cand for run in runs])
    return _SharedRows(matrix, in_ref, in_cand)


def _next_run(
    sketch: Array, sizes: Array, waiting: Array, offered: list[Quantised], layer: Layer
) -> _SharedRows | None:
    """The first waiting row, and all others that one matrix has at the same shift."""
    first = int(waiting[0])
    options = []
    for matrix in offered:
        gaps = matrix.gaps(sketch[[first]])[0]
        if gaps.min() > SAME_ROW * sizes[first]:
            continue
        for shift in {0, int(gaps.argmin()) - first}:
            rows = waiting[(waiting + shift >= 0) & (waiting + shift < len(gaps))]
            apart = np.square(matrix.sketch[rows + shift] - sketch[rows]).sum(axis=1) / sizes[rows]
            close = apart <= SAME_ROW
            if first in rows[close]:
                # A few columns may miss all of a row's large values, so a whole run is kept whole.
                kept = rows if close.mean() > 0.9 else rows[close]
                rank = matrix.is_like(layer), (1 - apart[close] / SAME_ROW).sum()
                options.append((rank, _SharedRows(matrix, kept, kept + shift)))
    return max(options, key=lambda option: option[0])[1] if options else None


def _is_rounding(
    rows: Array, held: Array, quantise: Callable[[Tensor], Tensor], limits: tuple[float, ...]
) -> bool:
    """Whether `held` is about as near to `rows` as its own quantiser would come."""
    gaps = held - rows
    if not gaps.any():
        return True
    if not np.isfinite(gaps).all():
        return False
    even = _spread(len(rows))
    suspects = [np.argsort(of(gaps) / of(rows))[-REQUANTISED // 2 :] for of in (_length, _peak)]
    chosen = np.concatenate([even, *suspects])
    rows, gaps = rows[chosen], gaps[chosen]
    expected_gaps = quantise(Tensor.of(rows)).values() - rows
    for size_of, limit in zip((_length, _peak), limits):
        if (size_of(gaps) / (size_of(expected_gaps) + SINGLE * size_of(rows)) > limit).any():
            return False
    count = len(even)
    return _is_noise(rows[:count], gaps[:count], expected_gaps[:count], limits[2])


def _is_noise(rows: Array, gaps: Array, expected_gaps: Array, limit: float) -> bool:
    """Whether these rows' gaps, taken together, have the size and the aimlessness of rounding."""
    rows, gaps, expected_gaps = (a.ravel().astype(float) for a in (rows, gaps, expected_gaps))
    noise = float(np.linalg.norm(expected_gaps) + SINGLE * np.linalg.norm(rows))
    # Rounding errors point every way, so a wrong scale shows long before it adds to their size.
    along = abs((gaps - expected_gaps) @ rows) / np.linalg.norm(rows) / noise
    if along > limit + CHANCE_DEVIATIONS / math.sqrt(rows.size):
        return False
    return bool(np.linalg.norm(gaps) <= OTHER_QUANTISER * noise)


def _is_reproduced(rows: Array, held: Array, quantise: Callable[[Tensor], Tensor]) -> bool:
    """Which shows a change far smaller than a step. A converter may go through 16 bits."""
    even = _spread(len(rows))
    rows, held = rows[even], held[even]
    limit = SAME_QUANTISER * np.linalg.norm(held - rows)
    sources = (Tensor.of(rows, dtype).astype("float32") for dtype in ("float32", *HALF))
    return any(np.linalg.norm(quantise(source).values() - held) <= limit for source in sources)


def _keeps_order(rows: Array, held: Array, block: int) -> bool:
    """Of two values that share a scale, the larger never rounds to less.

    That holds whichever release chose the scale, and with any importance matrix. So it tells a
    fine-tuned model's weights from its base's, where the quantiser at hand gives other values.
    """
    even = _spread(len(rows), max(ORDERED // rows.shape[1], 1))
    rows, held = rows[even].reshape(-1, block), held[even].reshape(-1, block)
    # A reference in fewer bits than the file's source has ties, which may come in either order.
    by_size = np.lexsort((held, rows), axis=1)
    return bool((np.diff(np.take_along_axis(held, by_size, axis=1), axis=1) >= 0).all())


def _spread(count: int, most: int = REQUANTISED) -> Array:
    return np.unique(np.linspace(0, count - 1, most).astype(int))


def _matrices_of(model: Model) -> Iterator[tuple[Layer, Weight]]:
    for layer in model.layers():
        for weight in layer.weights:
            if len(weight.shape) > 1 and not (weight.buffer or weight.tied_to):
                yield layer, weight


def _length(rows: Array) -> Array:
    return np.asarray(np.linalg.norm(rows, axis=1))


def _peak(rows: Array) -> Array:
    return np.asarray(np.abs(rows).max(axis=1))


def _rows(values: Array, layer: Layer) -> Array:
    shape = (len(values), -1) if layer.kind == "conv" else (-1, values.shape[-1])
    return np.asarray(values.reshape(shape), np.float32)


def _as_stored(values: Array) -> Array:
    return values


def _transposed(values: Array) -> Array:
    return np.swapaxes(values, -1, -2)


def _sketch(rows: Array) -> Array:
    return np.nan_to_num(rows[:, :: max(rows.shape[1] // SKETCH, 1)][:, :SKETCH])
