"""The one way from rounding noise to a limit: for outputs, inner tensors, gradients and decoding.

Each of those gathers its own observations. `climb` takes the best that can be had, and `limit_from`
makes the limit. docs/tolerances.md has the same as a user meets it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from ..core.relative_error import RelativeError
from ..core.tensors import HALF
from ..core.thresholds import (
    EXTRA_RUNS,
    FACTOR,
    FEW_ELEMENTS,
    LUCK_FACTOR,
    NOT_ROUNDING,
    PERTURBED_FACTOR,
    ROUNDING_FACTOR,
    ULP_FACTOR,
    ULP_SHARE,
)
from ..verdict.gaps import Gap
from ..verdict.kinds import GapKind

Observation = TypeVar("Observation")


@dataclass(frozen=True)
class Rung:
    """One way to know the noise, and how many times that noise a correct port may be off."""

    factor: float
    what: str


FLOAT64 = Rung(FACTOR, "the {side}'s rounding noise, from a rerun in float64")
ONE_ULP = Rung(PERTURBED_FACTOR, "the {side}'s response to a change of one ulp")
EMULATED = Rung(ULP_FACTOR, "what rounding to {dtype} does to the {side}")
UNMEASURED = Rung(FACTOR, "a noise that is assumed, since no rerun showed it")

LADDER = (FLOAT64, ONE_ULP, EMULATED, UNMEASURED)  # the best first


@dataclass(frozen=True)
class Noise:
    """How far rounding moves a tensor, and how that is known."""

    size: RelativeError
    rung: Rung
    side: str = ""  # the label of the side that showed it
    other: str = ""  # and of the other side
    dtype: str = ""  # whose rounding it is
    by_luck: bool = False  # it is one run's, on few elements, and so may be small by luck


@dataclass(frozen=True)
class Limit:
    value: RelativeError
    basis: str
    gap: Gap | None = None  # why a pass says less than usual

    def allows(self, error: RelativeError) -> bool:
        return error / self.value <= 1

    def raised_to(self, other: Limit) -> Limit:
        """The larger of the two on each measure, with the basis of this one."""
        return replace(self, value=self.value | other.value)


def climb(ways: Mapping[Rung, Callable[[], Observation | None]]) -> Observation | None:
    """What the best rung shows, of those that there is a way to observe. No worse one is run."""
    for rung in LADDER:
        observation = ways[rung]() if rung in ways else None
        if observation:
            return observation
    return None


def limit_from(noise: Noise) -> Limit:
    factor = _factor_of(noise)
    what = noise.rung.what.format(side=noise.side, other=noise.other, dtype=noise.dtype)
    return Limit(noise.size * factor, f"{factor:g} times {what}", _weakness_of(noise))


# These stand beside the ladder. They apply to an error that is over the ladder's limit, once a
# further run has shown rounding that the first one missed.

# The other side loses more to rounding than the one that was rerun.
EITHER_SIDE = Rung(FACTOR, "the rounding noise of the {side} or {other}")
# It may do so, and no rerun can tell, as with a dump of tensors.
ONE_SIDE_ONLY = Rung(PERTURBED_FACTOR, "the {side}'s rounding noise")
# It loses much more with the same logic, as a variance in one pass does.
SAME_LOGIC = Rung(ROUNDING_FACTOR, "the {side}'s rounding noise, as the two agree in float64")
# The terms of a gradient cancel, until its noise is over the ceiling for rounding.
CANCELLING = Rung(FACTOR, "the {side}'s rounding noise, which is large where terms cancel")
CANCELLING_ALIKE = Rung(PERTURBED_FACTOR, SAME_LOGIC.what)
# The terms of a 16-bit output cancel, as they may in a classifier's two logits.
TERMS_THAT_CANCEL = Rung(FACTOR, "what one ulp of {dtype} does to the {side}, as its terms cancel")
# One rounding changes a 16-bit output grossly, in the reference as well.
CHAOS = Rung(FACTOR, "what another rounding to {dtype} does to the {side}")
# A kernel refuses float64, as FlashAttention does, and so still rounds in the rerun.
NARROW_KERNEL = Rung(ULP_FACTOR, "what rounding the inputs of the {side}'s kernels otherwise does")
# One side has 16-bit weights that the other could not be given, as when they are folded. An ulp is
# 3.5 times what their rounding did, so the largest response of a few runs needs no factor.
OWN_WEIGHTS = Rung(1, "the {side}'s response to a change of one ulp in its own weights")
OWN_WEIGHTS_ONCE = Rung(FACTOR * ULP_SHARE, OWN_WEIGHTS.what)
OWN_WEIGHTS_BY_LUCK = Rung(ULP_FACTOR, OWN_WEIGHTS.what)


def _factor_of(noise: Noise) -> float:
    factor = noise.rung.factor
    if noise.rung is ONE_ULP and noise.size.whole:
        # The large factor stands for inner roundings that a change to the inputs misses. A large
        # response, as to inputs with an offset or in 16 bits, is itself the chief rounding.
        room = int(NOT_ROUNDING / noise.size.whole)
        factor = max(ULP_FACTOR, min(factor, room))
    return factor * LUCK_FACTOR if noise.by_luck else factor


def _weakness_of(noise: Noise) -> Gap | None:
    if noise.rung is ONE_ULP and noise.dtype in HALF:
        return unseen_below(noise.dtype, f", as the {noise.side} cannot be upcast")
    if noise.rung is ONE_ULP and noise.dtype != "float64":
        return Gap(GapKind.NOT_UPCAST, side=noise.side)
    if noise.rung is EMULATED:
        return unseen_below(noise.dtype, f", as the {noise.other} cannot be upcast")
    if noise.rung is ONE_SIDE_ONLY:
        return Gap(GapKind.NOT_RERUN)
    return None


def unseen_below(dtype: str, why: str) -> Gap:
    return Gap(GapKind.HALF_PRECISION, dtype, facts=(why,))


def as_float64_noise(noise: Noise) -> RelativeError:
    """The noise that gives the same limit on the first rung. A search keeps each place's so."""
    return noise.size * (_factor_of(noise) / FLOAT64.factor)


# The noise of few elements may be small by luck. An output or a gradient is then rerun more often,
# a decoding step is held to the other steps' limit too, and the rest are `by_luck`.


def is_few(elements: int) -> bool:
    return elements < FEW_ELEMENTS


def runs_for(elements: int) -> int:
    """How many runs measure the response to one ulp. The largest response counts."""
    return EXTRA_RUNS if is_few(elements) else 1


def among(limit: Limit, peers: Sequence[Limit]) -> Limit:
    """At least the median of its peers' limits."""
    median = np.median([peer.value.parts for peer in peers], axis=0)
    return replace(limit, value=limit.value | RelativeError(*median.tolist()))


def allowing_for_luck(used: float) -> float:
    """The share of a limit that an error takes, had that limit been made `by_luck`."""
    return used / LUCK_FACTOR
