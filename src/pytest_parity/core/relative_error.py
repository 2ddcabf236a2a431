"""Error relative to the reference, measured three ways so that no shape of error hides."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from .row_errors import ErrorBlock, RowErrors
from .tensors import Array, Tensor
from .thresholds import MANY_ROWS, QUIET_ROW, SENTINEL, SENTINEL_GAP, SUMMED_FILLS

# Beyond these magnitudes, and this error, squares would leave float32's range.
SMALLEST, LARGEST, LARGEST_ERROR = 1e-9, 1e9, 1e15
# An error of more units than this is held to it, so that its square is finite in float64.
MAX_UNITS = 1e99


@dataclass(frozen=True)
class RelativeError:
    whole: float  # L2 norm of the error over that of the reference
    row: float  # the same for the worst row
    element: float  # the worst |error| / (|reference| + its row's RMS)

    @classmethod
    def even(cls, level: float) -> RelativeError:
        return cls(level, level, level)

    def __or__(self, other: RelativeError) -> RelativeError:
        """The larger of each measure."""
        return RelativeError(*map(max, self.parts, other.parts))

    def __and__(self, other: RelativeError) -> RelativeError:
        return RelativeError(*map(min, self.parts, other.parts))

    def __add__(self, other: RelativeError) -> RelativeError:
        return RelativeError(*(a + b for a, b in zip(self.parts, other.parts)))

    def __mul__(self, factor: float) -> RelativeError:
        return RelativeError(*(part * factor for part in self.parts))

    def __truediv__(self, other: RelativeError) -> float:
        """How many times `other` this is, on the measure where that is most."""
        return max(a / b for a, b in zip(self.parts, other.parts))

    @property
    def parts(self) -> tuple[float, float, float]:
        return self.whole, self.row, self.element


def relative_error(ref: Tensor, cand: Tensor, mask: Array | None = None) -> RelativeError:
    """`mask`, which broadcasts to the tensors, says which elements count.

    The same non-finite value on both sides is no error here; any other is an infinite one.
    """
    gaps = RowErrors(ref, cand, mask)
    if gaps.plainly_none():
        return RelativeError.even(0.0)
    with np.errstate(all="ignore"):
        survey = _survey(gaps)
        if survey.worst in (0, math.inf):
            return RelativeError.even(survey.worst)
        if not survey.top:
            return RelativeError.even(1.0)
        rms = survey.row_scales()
        return RelativeError(
            math.sqrt(survey.squares.sum() / survey.ref_squares.sum()),
            float((np.sqrt(survey.squares / survey.counts) / rms).max()),
            survey.worst_element(rms),
        )


def error_but_for_one_row(ref: Tensor, cand: Tensor) -> float:
    """The error of the whole without its worst row's, if there are rows enough to spare it."""
    with np.errstate(all="ignore"):
        survey = _survey(RowErrors(ref, cand, None))
        squares = np.sort(survey.squares)
        if len(squares) >= MANY_ROWS:
            squares = squares[:-1]
        return float(np.sqrt(squares.sum() / survey.ref_squares.sum()))


def count_over(ref: Tensor, cand: Tensor, limit: RelativeError) -> int:
    """How many elements are over `limit.element`."""
    with np.errstate(all="ignore"):
        survey = _survey(RowErrors(ref, cand, None))
        pieces = survey.ratios(survey.row_scales())
        return sum(int((ratios > limit.element).sum()) for ratios in pieces)


def sentinels(size: Array) -> Array | None:
    """Where magnitudes stand far above all the others, as the fill value of a mask does."""

    def around(cut: float) -> tuple[float, float]:
        return float(size.max(where=size < cut, initial=0)), float(size[size >= cut].min())

    top = float(size.max(initial=0))
    if not SENTINEL <= top < math.inf:
        return None
    fill = _fill(top, around)
    if fill is None or not fill.rest:
        return None
    return size >= fill.cut


class _Fill(NamedTuple):
    cut: float  # every magnitude from here up is a fill
    rest: float  # the largest of the others

    @property
    def counts_as(self) -> float:
        """Among zeros it is an additive mask, whose unit is that of a logit."""
        return self.rest or 1.0


def _fill(top: float, around: Callable[[float], tuple[float, float]]) -> _Fill | None:
    """`around` gives the largest magnitude under a cut, and the smallest from there up."""
    rest = around(SENTINEL)[0]
    if 0 < rest < SENTINEL / SENTINEL_GAP:
        return _Fill(SENTINEL, rest)
    fill = None
    while top >= SENTINEL:  # one mask's fill may lie far above another's
        cut = top / SUMMED_FILLS
        rest, least = around(cut)
        stands_apart = rest * SENTINEL_GAP < cut
        # Beside nothing but zeros, only one constant value is a fill.
        if not stands_apart or (rest == 0 and least != top):
            break
        fill, top = _Fill(cut, rest), rest
    return fill


def _survey(gaps: RowErrors) -> _Survey:
    """Most tensors are read once. A mask's fill, or values out of range, call for a second pass."""
    first = _Survey(gaps)
    if not first.worst:
        return first
    fill = _fill_in(gaps, first)
    top = first.top if fill is None else fill.counts_as
    is_in_range = not top or (SMALLEST < top < LARGEST and first.worst < LARGEST_ERROR)
    if not is_in_range:
        return _Survey(gaps, fill, unit=top)
    return first if fill is None else _Survey(gaps, fill)


def _fill_in(gaps: RowErrors, first: _Survey) -> _Fill | None:
    def around(cut: float) -> tuple[float, float]:
        if cut == SENTINEL:
            return first.rest, math.nan
        rest, least = 0.0, math.inf
        for piece in gaps.pieces():
            where, under = piece.on.library.where, piece.size < cut
            rest = max(rest, float(where(under, piece.size, 0).max()))
            least = min(least, float(where(under, math.inf, piece.size).min()))
        return rest, least

    return _fill(first.top, around) if first.top >= SENTINEL else None


class _Peak(NamedTuple):
    """A piece's worst element, were each row judged on its own RMS. No floor can raise it."""

    ratio: float
    row: int
    rows: slice


class _Survey:
    """Sums by row, from one pass. A fill counts as the largest other value. All is over `unit`."""

    def __init__(
        self, gaps: RowErrors, fill: _Fill | None = None, unit: float | None = None
    ) -> None:
        self._gaps, self._fill, self._unit = gaps, fill, unit
        self.ref_squares, self.squares = np.zeros(gaps.height), np.zeros(gaps.height)
        self.counts = np.full(gaps.height, gaps.width)
        self.worst = self.top = 0.0  # the largest error, and the largest |reference|
        self.rest = 0.0  # the largest |reference| that cannot be a fill
        self._peaks: list[_Peak] = []
        for piece, scale in self._pieces():
            self._add(piece, scale)
        np.maximum(self.counts, 1, out=self.counts)

    def _pieces(self, wanted: Array | None = None) -> Iterator[tuple[ErrorBlock, Any]]:
        """Each with the |reference| that its elements are judged by, which a fill has too."""
        # A unit takes float64, which not every device has.
        for piece in self._gaps.pieces(wanted, on_host=self._unit is not None):
            size, error, scale = piece.size, piece.error, piece.size
            if self._fill is not None:
                where, huge = piece.on.library.where, size >= self._fill.cut
                like = self._fill.counts_as
                # A fill's own error counts in proportion to it.
                error = where(huge, error / size * like, error)
                scale = where(huge, like, size)
                size = where(huge, 0 if self._fill.rest else like, size)
            if self._unit is not None:
                size, error, scale = (x.astype(float) / self._unit for x in (size, error, scale))
                np.minimum(error, MAX_UNITS, out=error)
            yield piece._replace(size=size, error=error), scale

    def _add(self, piece: ErrorBlock, scale: Any) -> None:
        rows, size, error, worst, dead, on = piece
        top = float(size.max())
        rest = top if top < SENTINEL else float(on.library.where(size < SENTINEL, size, 0).max())
        self.worst, self.top = max(self.worst, worst), max(self.top, top)
        self.rest = max(self.rest, rest)
        ref_squares = on.fetch(on.squares(size))
        self._dtype = ref_squares.dtype  # numpy's name for the one that the pieces are in
        self.ref_squares[rows] += ref_squares
        self.counts[rows] -= dead
        if not worst:
            return
        self.squares[rows] += on.fetch(on.squares(error))
        width = self._gaps.width
        if size.shape[1] < width:  # the rest of the row is yet to come
            self._peaks.append(_Peak(math.inf, rows.start, rows))
            return
        rms = np.sqrt(self.ref_squares[rows] / np.maximum(self.counts[rows], 1))
        ratios = self._ratios(piece, scale, rms).reshape(-1)
        at = int(ratios.argmax())
        self._peaks.append(_Peak(float(ratios[at]), rows.start + at // width, rows))

    def _ratios(self, piece: ErrorBlock, scale: Any, rms: Array) -> Any:
        least = np.finfo(self._dtype).tiny  # so that a silent row gives no 0/0
        scale += piece.on.send(np.maximum(rms, least).astype(self._dtype)[:, None], scale)
        return piece.on.library.divide(piece.error, scale, out=scale)

    def ratios(self, rms: Array, wanted: Array | None = None) -> Iterator[Any]:
        """|error| / (|reference| + `rms`), piece by piece."""
        for piece, scale in self._pieces(wanted):
            yield self._ratios(piece, scale, rms[piece.rows])

    def row_scales(self) -> Array:
        rms: Array = np.sqrt(self.ref_squares / self.counts)
        if rms.min() < QUIET_ROW * rms.max():
            np.maximum(rms, QUIET_ROW * np.median(rms[rms > 0], overwrite_input=True), out=rms)
        return rms

    def worst_element(self, rms: Array) -> float:
        """Only a piece whose peak lies in a quiet row, or is not known, may need reading again."""
        loud = np.sqrt(self.ref_squares / self.counts) >= rms
        sure = (peak.ratio for peak in self._peaks if loud[peak.row] and peak.ratio < math.inf)
        worst = max(sure, default=0.0)
        doubtful = np.zeros(len(rms), bool)
        for peak in self._peaks:
            doubtful[peak.rows] |= peak.ratio > worst
        if doubtful.any():
            for ratios in self.ratios(rms, doubtful):
                worst = max(worst, float(ratios.max()))
        return worst
