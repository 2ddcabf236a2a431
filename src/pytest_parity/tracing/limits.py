"""The factors that turn rounding noise into a limit."""

from __future__ import annotations

from ..numerics.spread import Spread
from ..numerics.tensors import roundoff

# Correct code has reached 5 times the noise, and the faintest fault over 200.
FACTOR = 8
# Moving the inputs by one ulp sees less of the noise than float64 does.
NUDGE_FACTOR = 64
# An honest but careless kernel, such as a DFT by matrix, loses up to this much more.
ROUNDING_FACTOR = 256
# A whole ulp is some 3.5 times a rounding error, so this is near FACTOR times that.
ULP_FACTOR = 3
# So the response to one ulp in rounded weights is this share noise.
NUDGED_SHARE = 1 / ULP_FACTOR
# With fewer elements, one run's noise may be small by luck.
FEW_ELEMENTS = 16
EXTRA_RUNS = 3
SINGLE = roundoff("float32")
# In float32, a relative error this large is not rounding.
WIDE_LIMIT = 1e-3


def ceiling(precision: str) -> float:
    """Noise above this is not rounding: the rerun computed something else."""
    return max(WIDE_LIMIT, 32 * roundoff(precision))


def nudge_factor(response: Spread) -> float:
    """How many times its response to one ulp a side may be off.

    The large factor stands for inner roundings that a nudge misses. A large response, as to inputs
    with an offset or in 16 bits, is itself the chief rounding.
    """
    room = WIDE_LIMIT / response.whole if response.whole else NUDGE_FACTOR
    return max(ULP_FACTOR, min(NUDGE_FACTOR, int(room)))
