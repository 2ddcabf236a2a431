"""Makes a run of one side keep the operations before some of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Set
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from ..backends.programs import ListedOp, ProgramListing, Sketchable
from ..core.taps import END, Calls, Event, Hook, Tap
from ..core.tensors import Tensor
from ..sides.runs import RunSpec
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


class SketchedRun(NamedTuple):
    run: Sketchable
    steps: list[ListedOp]


def sketched(
    side: Side, spec: RunSpec, outputs: Callable[[Any], dict[str, Any]], path: str
) -> SketchedRun | None:
    """A whole run that ends in the output at `path`, and its sketch. Raises `RunError`."""
    recorder = side.models[0].recorder(spec.upcast_from, set())
    recorder.for_a_sketch()
    runs: list[Sketchable | None] = [None]

    def function(*args: Any, **kwargs: Any) -> Any:
        with recorder.recording():
            output = side.function(*args, **kwargs)
        runs.append(recorder.whole_run(outputs(output).get(path)))
        return output

    def hook(event: Event) -> None:
        # A worker sees the model return its result, but not the output that is made of that.
        if event.layer == "" and event.edge == "out":
            floats = [slot for slot, tensor in event.tensors.items() if "float" in tensor.dtype]
            if floats:
                runs.append(recorder.whole_run_passing(path if path in floats else floats[0]))

    def sketch(output: Any) -> SketchedRun | None:
        """While the weights are still as the run had them."""
        run = next(filter(None, reversed(runs)), None)
        return SketchedRun(run, run.sketch()) if run else None

    watched = replace(side, function=function, intercept=recorder.intercept)
    result: SketchedRun | None = watched.watch(spec, hook, keep=sketch, reading=set()).output
    return result
