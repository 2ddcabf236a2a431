"""The limit for a 16-bit output that one rounding can change grossly.

In some trained models, the logits of a few tokens in bfloat16 are unrelated to those in float64.
Only the reference is asked how far that goes, so careless 16-bit code in the candidate gains
nothing by its own noise.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ..core.relative_error import RelativeError
from ..core.tensors import Tensor
from ..core.thresholds import CHAOTIC, EXTRA_RUNS
from .cancelling import compare_logic_however_noisy
from .ladder import CHAOS, Limit, Noise, limit_from, unseen_below
from .precision import Rounding, emulating
from .side_output import SideOutput


def where_chaotic(
    coarse: SideOutput, fine: SideOutput, plan: Rounding | None, error: RelativeError
) -> Limit | None:
    """One that allows `error`. None unless the two agree in float64, and the reference is so."""
    ref = coarse if coarse.label == "reference" else fine
    logic = compare_logic_however_noisy(coarse, fine, plan)
    if logic is None or logic.limit.gap or not logic.agrees:
        return None
    size = RelativeError.even(0.0)
    for moved in _rounded_otherwise(ref, coarse.digits):
        apart = ref.between(ref.plain, moved)
        if not math.isfinite(apart.whole):
            continue
        size |= apart
        limit = limit_from(Noise(size, CHAOS, ref.label, dtype=coarse.digits))
        if size.row > CHAOTIC and limit.allows(error):
            why = ", if it is in 16 bits alone: there one rounding changes some outputs grossly"
            basis = f"{limit.basis}; in float64 the two agree"
            return Limit(limit.value, basis, unseen_below(coarse.digits, why))
    return None


def _rounded_otherwise(ref: SideOutput, dtype: str) -> Iterator[Tensor]:
    """The reference's output with other roundings to `dtype`. The cheapest come first."""
    if not ref.is_lossy:
        spec = emulating(ref.side, dtype)
        emulated = ref.rerun(replace(spec, name=("emulated", dtype))) if spec else None
        yield from filter(None, [emulated])
        return
    yield from filter(None, [replace(ref, may_cancel=True).in_float64()])
    for seed in range(EXTRA_RUNS):
        yield from filter(None, [ref.perturbed(seed)])
