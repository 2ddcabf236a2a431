"""Makes a run of one side keep the operations before some of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Set
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from ..backends.programs import ProgramListing
from ..core.taps import END, Calls, Event, Hook, Tap
from ..core.tensors import Tensor
from ..sides.side import Side


def recording(
    side: Side,
    upcast_from: str | None,
    cuts: Set[Tap],
    wanted: Set[Tap],
    outputs: Callable[[Any], dict[str, Any]],
) -> tuple[Side, dict[Tap, ProgramListing | None]]:
    """The side to run with a hook, and a dict that this run fills in.

    For each `wanted` tap, the dict gets the operations that made its tensor from those at `cuts`.
    """
    recorder = side.models[0].recorder(upcast_from, set(cuts))
    programs: dict[Tap, ProgramListing | None] = {}

    def function(*args: Any, **kwargs: Any) -> Any:
        with recorder.recording():
            output = side.function(*args, **kwargs)
        for path, native in outputs(output).items():
            tap = Tap("", 0, END, path)
            if tap in wanted:
                programs[tap] = recorder.program(native)
        return output

    def intercept(hook: Hook, reading: set[str] | None) -> AbstractContextManager[None]:
        calls = Calls()

        def keeping(event: Event) -> dict[str, Tensor] | None:
            for arg, tap in calls.taps(event).items():
                if tap in wanted:
                    programs[tap] = recorder.passing(arg)
            return hook(event)

        return recorder.intercept(keeping, reading)

    return replace(side, function=function, intercept=intercept), programs
