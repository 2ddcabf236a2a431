"""What the reruns say of one output: its limit, and what they showed of a failure."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..core.relative_error import RelativeError
from ..core.tensors import Array, Tensor
from ..verdict.causes import Cause
from .ladder import Limit

REMAINS = "the difference remains when both sides run in float64"


@dataclass(frozen=True)
class Measured:
    limit: Limit
    # These three are for the report, if the output fails.
    cause: Cause | None = None
    confirmed: bool = False
    detail: str = ""
    # The output fails whatever its own error, if one that only a rerun showed is over its limit.
    hidden: float = 0.0  # how many times
    in_float64: RelativeError | None = None  # that error
    random_side: str | None = None  # the side that disagrees with itself, if one does
    of_part: bool = False  # the limit is set by a part that is too small to show in the whole

    def passes(self, error: RelativeError) -> bool:
        return not self.hidden and self.limit.allows(error)


# Given an output's path, both tensors and the mask. It gives None if no rerun showed the noise.
Measure = Callable[[str, Tensor, Tensor, Array | None], Measured | None]
