"""The compared outputs, as the search inside the models needs them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..numerics.tensors import Array


@dataclass(frozen=True)
class Ends:
    of_reference: Callable[[Any], dict[str, Any]]  # an output's native tensors, by path
    of_candidate: Callable[[Any], dict[str, Any]]
    live: dict[str, Array]  # the user's masks, shaped to broadcast over their outputs
    agree: bool  # the verdict on the plain run
    error: float | None  # its largest relative error, if floats were compared
    dtype: str  # the coarsest of the candidate's outputs
