"""One dense layer on joined inputs, against a layer for each input whose results are summed.

The inputs say which columns go where: the narrower one's values are a band of the wider one's.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ..core.tensors import Array
from .likeness import TargetInput, distance
from .options import NEAREST, Pool, Rows, SourceOption
from .parts import LayerPart

# Values have shown these options to be right, so they come before any plain copy.
SHOWN = -1


def column_options(target: LayerPart, floats: TargetInput, pool: Pool) -> Iterator[SourceOption]:
    if not _is_a_plain_dense(target) or floats.values.shape[-1:] != (target.width,):
        return
    pieces: dict[int, Rows] = {}  # by where each starts in the target
    for source, given in itertools.islice(_of_other_widths(target, pool), 2 * NEAREST):
        if source.width > target.width:
            start = _start_of_band(given, floats.values, floats.limit)
            if start is not None:
                band = Rows(source, start=start, stop=start + target.width)
                yield SourceOption("columns", (band,), cost=SHOWN)
        else:
            start = _start_of_band(floats.values, given, floats.limit)
            if start is not None:
                pieces.setdefault(start, Rows(source, stop=source.width))
    joined = [pieces[start] for start in sorted(pieces)]
    stops = itertools.accumulate(piece.length for piece in joined)
    if [0, *stops] == [*sorted(pieces), target.width]:
        yield SourceOption("columns", tuple(joined), cost=SHOWN)


def _is_a_plain_dense(part: LayerPart) -> bool:
    return part.kind == "dense" and not part.hidden and "gain" not in part.roles


def _of_other_widths(target: LayerPart, pool: Pool) -> Iterator[tuple[LayerPart, Array]]:
    """The sources with as many outputs, each with its input."""
    for source in filter(pool.is_free, pool.on_offer()):
        given = source.call.main("in") if source.call else None
        if not given or not _is_a_plain_dense(source) or given.shape[-1:] != (source.width,):
            continue
        if len(source.main) == len(target.main) and source.width != target.width:
            yield source, given.kept.get()


def _start_of_band(wide: Array, narrow: Array, limit: float) -> int | None:
    width = narrow.shape[-1]
    wide, narrow = wide.reshape(-1, wide.shape[-1]), narrow.reshape(-1, width)
    if len(wide) != len(narrow) or not narrow.any():
        return None
    # The largest value is the least likely to have a twin.
    row, column = np.unravel_index(np.abs(narrow).argmax(), narrow.shape)
    starts = wide[row, column : column + wide.shape[1] - width + 1]
    start = int(np.abs(starts - narrow[row, column]).argmin())
    return start if distance(wide[:, start : start + width], narrow) <= limit else None
