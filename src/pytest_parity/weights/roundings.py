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

import numpy as np

from ..backends.protocol import Model, Offloaded
from ..core.modules import STORED_AS, Layer, Weight
from ..core.tensors import HALF, Array, Tensor, kind_of
from ..core.thresholds import CALIBRATED, OTHER_QUANTISER, ROUNDED, SAME_QUANTISER, SAME_ROW, SINGLE

# The columns by which rows are paired.
SKETCH = 64
# The rows that tell whether a weight was transposed.
PROBES = 5
# Each run of rows takes a search. A head's interleaved channels, or a stack's experts, are runs.
MAX_RUNS = 1024
# Rows that are quantised again: this many evenly spaced, and as many of the most suspect.
REQUANTISED = 32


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


class Roundings:
    def __init__(self, reference: Model, candidate: Model) -> None:
        self._ref, self._cand = reference, candidate
        self.quantised: list[Quantised] = []
        self._by_width: dict[int, list[Quantised]] = defaultdict(list)
        for layer in (each for each in candidate.layers() if STORED_AS in each.settings):
            for weight in (w for w in layer.weights if _has_rows(w)):
                rows = _rows(candidate.read(weight.name).values(), layer)
                self.quantised.append(
                    Quantised(weight, layer, _sketch(rows), ~np.asarray(rows.any(axis=1)))
                )
                self._by_width[rows.shape[1]].append(self.quantised[-1])

    def __iter__(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each weight of the reference that has a rounding: its name, its values and those."""
        for layer in self._ref.layers():
            for weight in (w for w in layer.weights if _has_rows(w)):
                try:
                    original = self._ref.read(weight.name)
                except Offloaded:
                    continue
                if kind_of(original.dtype) == "float":
                    rounded = self._rounded(weight.name, layer, original.values())
                    if layer.kind == "embedding":  # a head may be its transpose, and have no name
                        head = replace(layer, kind="dense")
                        self._rounded(weight.name, head, original.values())
                    yield from (
                        [] if rounded is None else [(weight.name, original, Tensor.of(rounded))]
                    )
        # Where the quantiser is known to be the one at hand, other values had another source.
        known = {each.kind for each in self.quantised if each.holders and each.exact}
        for each in (each for each in self.quantised if not each.exact and not each.calibrated):
            if each.kind in known or each.layer.settings.get("fixed_quantiser"):
                each.vouched[:] = False

    def _rounded(self, name: str, layer: Layer, values: Array) -> Array | None:
        turn = min((_as_stored, _transposed), key=lambda way: self._distance(way(values), layer))
        rows = _rows(turn(values), layer)
        pairs = self._paired(_sketch(rows), self._by_width[rows.shape[1]], layer)
        rounded = None
        for each, (own, theirs) in pairs.items():
            held = _rows(self._cand.read(each.weight.name).values(), each.layer)[theirs]
            quantise = partial(self._cand.quantise, each.weight.name)
            limits = CALIBRATED if each.calibrated else ROUNDED
            if 2 * len(theirs) > len(each.vouched):
                each.source = name
            if _is_rounding(rows[own], held, quantise, limits):
                rounded = rows.copy() if rounded is None else rounded
                rounded[own], each.vouched[theirs] = held, True
                each.exact &= not each.calibrated and _is_reproduced(rows[own], held, quantise)
                each.holders.append(layer.path)
        return None if rounded is None else turn(rounded.reshape(turn(values).shape))

    def _distance(self, values: Array, layer: Layer) -> tuple[bool, float]:
        """From a few of these rows to the nearest matrix. One of a like layer comes first."""
        rows = values.reshape(len(values), -1) if layer.kind == "conv" else values
        probes = _sketch(_rows(rows[..., :: max(rows.shape[-2] // PROBES, 1), :], layer)[:PROBES])
        sizes = np.square(probes).sum(axis=1) + np.finfo(np.float32).tiny
        found = [(True, math.inf)]
        for each in self._by_width[rows.shape[-1]]:
            gap = float(np.quantile(each.gaps(probes).min(axis=1) / sizes, 0.25))
            found.append((gap > SAME_ROW or not each.is_like(layer), gap))
        return min(found)

    @staticmethod
    def _paired(
        sketch: Array, offered: list[Quantised], layer: Layer
    ) -> dict[Quantised, tuple[Array, Array]]:
        """For each matrix that has some of these rows: their numbers here, and there."""
        sizes = np.square(sketch).sum(axis=1)
        waiting = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        runs: dict[Quantised, list[Array]] = defaultdict(list)
        # The rows of a table are tokens, so no other order of them is the same table.
        for _ in range(1 if layer.kind == "embedding" else MAX_RUNS):
            found = waiting.size and (
                _run(sketch, sizes, waiting, [*runs], layer)
                or _run(sketch, sizes, waiting, offered, layer)
            )
            if not found:
                break
            each, own, shift = found
            runs[each].append(np.stack([own, own + shift]))
            waiting = waiting[~np.isin(waiting, own)]
        joined = {each: np.concatenate(parts, axis=1) for each, parts in runs.items()}
        return {each: (numbers[0], numbers[1]) for each, numbers in joined.items()}


def _run(
    sketch: Array, sizes: Array, waiting: Array, offered: list[Quantised], layer: Layer
) -> tuple[Quantised, Array, int] | None:
    """The matrix that has the first waiting row, the rows that it has at that shift, and it."""
    first, options = int(waiting[0]), []
    for each in offered:
        gaps = each.gaps(sketch[[first]])[0]
        if gaps.min() > SAME_ROW * sizes[first]:
            continue
        for shift in {0, int(gaps.argmin()) - first}:
            own = waiting[(waiting + shift >= 0) & (waiting + shift < len(gaps))]
            apart = np.square(each.sketch[own + shift] - sketch[own]).sum(axis=1) / sizes[own]
            close = apart <= SAME_ROW
            if first in own[close]:
                # A few columns may miss all of a row's large values, so a whole run is kept whole.
                kept = own if close.mean() > 0.9 else own[close]
                rank = each.is_like(layer), (1 - apart[close] / SAME_ROW).sum()
                options.append((rank, (each, kept, shift)))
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
    suspect = (np.argsort(of(gaps) / of(rows))[-REQUANTISED // 2 :] for of in (_length, _peak))
    chosen = np.concatenate([even, *suspect])
    rows, gaps = rows[chosen], gaps[chosen]
    own = quantise(Tensor.of(rows)).values() - rows
    for of, limit in zip((_length, _peak), limits):
        if (of(gaps) / (of(own) + SINGLE * of(rows)) > limit).any():
            return False
    rows, gaps, own = (each[: len(even)].ravel().astype(float) for each in (rows, gaps, own))
    noise = float(np.linalg.norm(own) + SINGLE * np.linalg.norm(rows))
    # Rounding errors point every way, so a wrong scale shows long before it adds to their size.
    along = abs((gaps - own) @ rows) / np.linalg.norm(rows) / noise
    if along > limits[2] + 6 / math.sqrt(rows.size):
        return False
    return bool(np.linalg.norm(gaps) <= OTHER_QUANTISER * noise)


def _is_reproduced(rows: Array, held: Array, quantise: Callable[[Tensor], Tensor]) -> bool:
    """Which shows a change far smaller than a step. A converter may go through 16 bits."""
    rows, held = (each[_spread(len(rows))] for each in (rows, held))
    limit = SAME_QUANTISER * np.linalg.norm(held - rows)
    sources = (Tensor.of(rows, dtype).astype("float32") for dtype in ("float32", *HALF))
    return any(np.linalg.norm(quantise(each).values() - held) <= limit for each in sources)


def _spread(count: int) -> Array:
    return np.unique(np.linspace(0, count - 1, REQUANTISED).astype(int))


def _has_rows(weight: Weight) -> bool:
    return len(weight.shape) > 1 and not (weight.buffer or weight.tied_to)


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
