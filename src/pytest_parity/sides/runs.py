"""One run of a side: how it is asked for, what it gives, and how it fails."""

from __future__ import annotations

import itertools
import math
import os
import traceback
from dataclasses import dataclass, field
from typing import Any

from .. import backends
from ..backends.runs import RunLog
from ..core.objects import with_own_tensors
from ..core.tensors import FLOAT16_DIGITS, Tensor
from ..core.trees import leaves
from ..phrases import without_values
from .inputs import Alter

TRACEBACK_FRAMES = 6


@dataclass(frozen=True)
class RunSpec:
    """How one run is made. Equal specs ask for the same run."""

    why: str = field(default="for its output", compare=False)
    # Plain data that identifies a rerun. Recordings store the rerun under this name, so a later
    # release must keep it.
    name: Any = None
    reset: bool = True  # afterwards, put back what the run changed in the models
    upcast_from: str | None = None  # to run in float64, give the side's usual precision here
    # A run in float64 still rounds in places, as before a kernel that refuses float64. With this,
    # it rounds differently there, so that the noise of those places shows.
    dither: bool = False
    round_inputs: str | None = None  # to this dtype
    perturb_inputs: int | None = None  # by one ulp, with this seed
    round_weights: tuple[tuple[str, ...], str] | None = None  # (their names, the dtype)
    # By one ulp: (their names or None for all, the seed).
    perturb_weights: tuple[tuple[str, ...] | None, int] | None = None
    round_activations: str | None = None  # to this dtype, wherever they pass between modules

    @property
    def alters_inputs(self) -> bool:
        return bool(self.upcast_from or self.round_inputs) or self.perturb_inputs is not None

    def alteration(self, precision: str | None) -> Alter:
        """What is done to each floating-point input of a side that computes in `precision`."""
        seeds = itertools.count(self.perturb_inputs or 0)

        def alter(tensor: Tensor) -> Tensor:
            # Rounded first, or a float16 side would round twice and a bfloat16 side once.
            if self.round_inputs == FLOAT16_DIGITS:
                tensor = tensor.rounded(FLOAT16_DIGITS)
            elif self.round_inputs:
                tensor = tensor.astype(self.round_inputs)
            if precision:
                tensor = tensor.astype(precision)
            if self.perturb_inputs is not None:
                tensor = tensor.perturbed(next(seeds))
            if self.upcast_from:
                tensor = tensor.astype("float64")
            return tensor

        return alter

    def __str__(self) -> str:
        ways = {
            "in float64": self.upcast_from,
            "dithered": self.dither,
            f"inputs rounded to {self.round_inputs}": self.round_inputs,
            "inputs perturbed": self.perturb_inputs is not None,
            "weights rounded": self.round_weights,
            "weights perturbed": self.perturb_weights,
            "activations rounded": self.round_activations,
        }
        how = ", ".join(way for way, is_used in ways.items() if is_used)
        return f"{self.why} ({how})" if how else self.why


PLAIN = RunSpec()
STATEFUL = RunSpec(reset=False)  # for a check that is about what one run leaves to the next


@dataclass(frozen=True)
class Run:
    output: Any  # None if a hook ended the run early
    log: RunLog = field(default_factory=RunLog)

    @property
    def elements(self) -> int:
        tensors = filter(backends.is_tensor, leaves(self.output).values())
        return sum(math.prod(tensor.shape) for tensor in tensors)


def snapshot(output: Any) -> Any:
    """The output as it is now: a later run may write to the same memory."""

    def copied(value: Any) -> Any:
        framework = backends.of_tensor(value)
        return framework.copy(value) if framework else value

    return with_own_tensors(output, backends.is_tensor, copied)


class RunError(Exception):
    """A side raised. The message is its traceback, without our own frames."""

    def __init__(self, label: str, error: Exception, *, fed: bool = True) -> None:
        frames = _frames_of_the_user(error)
        lines = traceback.format_list(frames) + traceback.format_exception_only(error)
        super().__init__(without_values("".join(lines).rstrip()))
        self.label = label
        self.summary = type(error).__name__
        self.out_of_memory = backends.is_out_of_memory(error)
        # With no frame of the user's, it was the call itself that failed, and not the model's code.
        is_bad_call = isinstance(error, TypeError) and "argument" in str(error) and not frames
        self.wants_inputs = is_bad_call and not fed  # `fed`: the side was given some input


def _frames_of_the_user(error: Exception) -> list[traceback.FrameSummary]:
    """Without our frames and the frameworks' plumbing. Of many, the first and the last few."""
    our_package = os.path.dirname(os.path.dirname(__file__))
    plumbing = {name for backend in backends.declared().values() for name in backend.plumbing}
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(our_package) and frame.name not in plumbing
    ]
    if len(frames) > TRACEBACK_FRAMES:
        innermost = frames[-(TRACEBACK_FRAMES - 1) :]
        return [frames[0], *innermost]
    return frames


class OverBudget(BaseException):
    """A side has made all the runs that it was allowed. No `except Exception` may hide that."""


class Allowance:
    """A number of runs that a side may still make."""

    def __init__(self) -> None:
        self.left = math.inf
        self.spent = 0

    def spend(self) -> None:
        if self.left < 1:
            raise OverBudget
        self.left -= 1
        self.spent += 1
