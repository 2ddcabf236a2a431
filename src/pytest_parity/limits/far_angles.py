"""The limit for outputs at far positions, where float32 holds a rope's angles only coarsely.

An angle is a position times a frequency. So to round it is to move its token by the position times
one rounding: by 1/500 of a position at 32,768. What a move by one whole position does can be
measured on any side, also where a rerun in float64 cannot be made, or would not reach a table.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from ..core.masks import select
from ..core.relative_error import RelativeError, relative_error
from ..core.tensors import Array, Tensor, is_inexact
from ..core.thresholds import FACTOR, FAR_FAULT, SINGLE
from ..verdict.gaps import Gap
from ..verdict.kinds import GapKind
from .ladder import Limit, Noise, Rung, limit_from
from .measured import Measure, Measured

FAR_ANGLES = Rung(FACTOR, "what rounding the angles of such positions does to the reference")


def response_to_a_move(outputs: Iterable[tuple[Tensor, Tensor]], share: float) -> RelativeError:
    """From outputs before and after this share of the tokens moved one position from the last."""
    response = RelativeError.even(0.0)
    for before, after in outputs:
        if is_inexact(before.dtype):
            response |= relative_error(before, after)
    # Rounding moves them all.
    return replace(response, whole=response.whole / math.sqrt(share))


def angle_noise(response: RelativeError, furthest: int) -> RelativeError:
    return response * (furthest * SINGLE)


def beside_angle_noise(measure: Measure, noise: RelativeError | None) -> Measure:
    """The usual measure, whose reruns are made only for an error that the angles do not explain.

    A limit under which a fault could pass has the gap `noise`.
    """
    if noise is None:
        return measure
    angles = limit_from(Noise(noise | RelativeError.even(SINGLE), FAR_ANGLES))

    def with_angles(path: str, ref: Tensor, cand: Tensor, mask: Array | None) -> Measured | None:
        error = relative_error(select(ref, mask), select(cand, mask))
        if angles.allows(error):
            return Measured(_noting(angles, unseen=error.row))
        measured = measure(path, ref, cand, mask)
        if measured is None:
            return None
        # With no gap, the limit on a 16-bit side is backed by reruns of both in float64.
        unseen = error.row if measured.limit.gap else 0.0
        limit = _noting(_larger(measured.limit, angles), unseen)
        # Beneath 16 bits, a side's angles may still be float32's, as in MLX's fast rope.
        if measured.in_float64 is not None and angles.allows(measured.in_float64):
            return Measured(_noting(limit, unseen=measured.in_float64.row))
        return replace(measured, limit=limit)

    return with_angles


def _larger(usual: Limit, angles: Limit) -> Limit:
    basis = angles.basis if angles.value.whole > usual.value.whole else usual.basis
    return Limit(usual.value | angles.value, basis)


def _noting(limit: Limit, unseen: float) -> Limit:
    """`unseen` is the error that is put down to rounding, in the worst row."""
    if unseen <= FAR_FAULT:
        return limit
    return replace(limit, gap=Gap(GapKind.NOISE, facts=(f"{limit.value.whole:.1%}",)))
