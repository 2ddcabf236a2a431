"""How a side computes, as far as its models declare it and its runs have shown it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ..backends.protocol import Model
from ..backends.runs import LARGE_ANGLES, Route, RunLog
from ..core.tensors import HALF, coarsest

# TF32 multiplies with the digits of float16.
TF32_DIGITS = "float16"


class Arithmetic:
    """It holds on any input, so a side shares it with those that are made from it.

    Autocast, for one, cannot be seen in a model, and is known only once that has run.
    """

    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models
        self._shown = RunLog()  # by all the runs together, but for their routes
        self.routes: list[Route] = []  # the top-k choices of the latest run that logged some
        # Whether it runs to its end in float64, once that was tried, and what it has to be told.
        self.runs_in_float64: bool | None = None
        self.claimed_dtype: str | None = None

    def learn(self, log: RunLog) -> None:
        self._shown.add(replace(log, routes=[]))
        if log.routes:
            self.routes = log.routes

    @cached_property
    def precision(self) -> str | None:
        """The dtype that the side's models compute in, if they agree on one."""
        dtypes = {model.precision() for model in self._models} - {None}
        return dtypes.pop() if len(dtypes) == 1 else None

    @cached_property
    def has_quantised_weights(self) -> bool:
        return any(model.is_quantised() for model in self._models)

    @property
    def autocast(self) -> str | None:
        return self._shown.autocast

    @property
    def tf32(self) -> bool:
        """Whether a model has TF32 switched on for its device. Only a run tells of a worker's."""
        return self._declares_tf32 or self._shown.tf32

    @cached_property
    def _declares_tf32(self) -> bool:
        return any(model.uses_tf32() for model in self._models)

    @property
    def digits(self) -> str:
        """The dtype whose rounding it has."""
        dtype = coarsest(self.precision or "float32", self.autocast)
        return TF32_DIGITS if dtype == "float32" and self.tf32 else dtype

    @property
    def samples(self) -> bool:
        """It draws random numbers, other than for dropout."""
        return self._shown.samples

    @property
    def routed(self) -> bool:
        """It chooses by top-k, as among experts."""
        return bool(self.routes)

    @property
    def fallbacks(self) -> dict[str, str]:
        """The kernels that refused float64, and the dtype that each ran in."""
        noted = self._shown.fallbacks
        return {name: dtype for name, dtype in noted.items() if name != LARGE_ANGLES}

    @property
    def has_large_angles(self) -> bool:
        """A run in float64 took the sine or cosine of one, as a sinusoidal embedding does."""
        return LARGE_ANGLES in self._shown.fallbacks

    @property
    def fallback(self) -> str | None:
        """The coarsest of those dtypes."""
        return coarsest(*self.fallbacks.values()) if self.fallbacks else None

    def is_upcast(self, dtype: str) -> bool:
        """On a device with no float64, float32 serves a 16-bit side as well."""
        if dtype == "float32":
            return self._shown.no_float64 and self.digits in HALF
        return dtype in ("float64", "complex128")
