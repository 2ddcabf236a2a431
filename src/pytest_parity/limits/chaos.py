"""The limit for a 16-bit output that one rounding can change grossly.

In some trained models, the logits of a few tokens in bfloat16 are unrelated to those in float64.
A 16-bit candidate is never asked how far that goes, so careless code in it gains nothing by its own
noise. To leave float16's range changes an output grossly too, but is a fault, and does not count.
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
    """One that allows `error`. None unless the two agree in float64, and a witness shows chaos."""
    logic = compare_logic_however_noisy(coarse, fine, plan)
    if logic is None or logic.limit.gap or not logic.agrees:
        return None
    witness = _witness(coarse, fine)
    size = RelativeError.even(0.0)
    for moved in _rounded_otherwise(witness, coarse.digits):
        apart = witness.between(witness.plain, moved)
        if not math.isfinite(apart.whole):
            continue
        size |= apart
        limit = limit_from(Noise(size, CHAOS, witness.label, dtype=coarse.digits))
        if size.row > CHAOTIC and limit.allows(error):
            why = ", if it is in 16 bits alone: there one rounding changes some outputs grossly"
            basis = f"{limit.basis}; in float64 the two agree"
            return Limit(limit.value, basis, unseen_below(coarse.digits, why))
    return None


def _witness(coarse: SideOutput, fine: SideOutput) -> SideOutput:
    """The reference, unless it may have left float16's range and the candidate cannot have."""
    if coarse.precision == "float16" and not fine.is_lossy:
        return fine
    return coarse if coarse.label == "reference" else fine


def _rounded_otherwise(output: SideOutput, dtype: str) -> Iterator[Tensor]:
    """The output with other roundings to `dtype`. The cheapest come first."""
    if not output.is_lossy:
        spec = emulating(output.side, dtype)
        emulated = output.rerun(replace(spec, name=("emulated", dtype))) if spec else None
        yield from filter(None, [emulated])
        return
    if output.precision != "float16":  # whose distance from float64 may be an underflow
        yield from filter(None, [replace(output, may_cancel=True).in_float64()])
    for seed in range(EXTRA_RUNS):
        yield from filter(None, [output.perturbed(seed)])
