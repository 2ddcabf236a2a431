"""Prove the known answers without `bisect`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from benchmarks.faults.case import Case, Port
from benchmarks.faults.foreign import events_of, is_foreign, layers_of
from benchmarks.faults.outputs import candidate_output, raw_candidate_output, reference_output
from benchmarks.faults.planting import submodules

# The relative L2 error allowed at the output. The half types keep 8 and 11 bits, and float32's 24
# go through long sums whose order differs between the two sides.
ROUNDING = {torch.bfloat16: 5e-2, torch.float16: 6e-3, torch.float32: 1e-5}


def verify(case: Case) -> tuple[str, list[str]]:
    """The figures measured for a case, and what is wrong with its answer."""
    with case.build() as port:
        output = candidate_output(port)
        error = _distance(output, reference_output(port))
        if not case.faults:
            allowed = ROUNDING[_dtype(port.candidate)]
            problems = [] if error <= allowed else [f"is not within {allowed:.0e} of the reference"]
            return f"error {error:.1e}", problems
        paths = (layers_of if is_foreign(port.candidate) else submodules)(port.candidate)
        events = _events(port)

    changes, problems = [], []
    for index, fault in enumerate(case.faults):
        with case.build(omit=index) as repaired:
            changes.append(_distance(output, candidate_output(repaired)))
            first = _first_change(events, _events(repaired))
        if changes[-1] == 0:
            problems.append(f"the fault at {fault.places[0]!r} does not change the output")
        if first not in fault.places:
            problems.append(f"the fault at {fault.places[0]!r} first shows at {first!r}")
        problems += [f"has no module {place!r}" for place in fault.places if place not in paths]
    moved = " ".join(f"{change:.1e}" for change in changes)
    return f"error {error:.1e}, moved by {moved}", problems


def _distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def _dtype(model: Any) -> torch.dtype:
    return next(model.parameters()).dtype if isinstance(model, torch.nn.Module) else torch.float32


def _events(port: Port) -> list[tuple[str, list[bytes]]]:
    """The tensors at each entry to and exit from a module of the candidate, in order."""
    if is_foreign(port.candidate):
        return events_of(port)
    events = []

    def watch(path: str, module: Any) -> None:
        name = "forward" if isinstance(module, torch.nn.Module) else "call"
        method = getattr(module, name)

        def watched(*args, **kwargs):
            events.append((path, list(_contents(args))))
            output = method(*args, **kwargs)
            events.append((path, list(_contents(output))))
            return output

        # The candidate is thrown away afterwards, so this is never undone.
        setattr(module, name, watched)

    for path, module in submodules(port.candidate).items():
        watch(path, module)
    raw_candidate_output(port)
    return events


def _contents(value: Any) -> Iterator[bytes]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        for item in value:
            yield from _contents(item)
    elif torch.is_tensor(value):
        yield value.detach().float().numpy().tobytes()
    elif hasattr(value, "numpy"):
        yield value.numpy().tobytes()


def _first_change(faulty: list, repaired: list) -> str | None:
    # An added or missing module makes one list longer, but only after the first change.
    return next((a[0] for a, b in zip(faulty, repaired, strict=False) if a != b), None)
