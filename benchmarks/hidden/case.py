"""What a hidden fault is, and the check that a case really is one."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pytest_parity import Check, Parity

AGREES = 1e-5
DIFFERS = 1e-3


@dataclass(frozen=True)
class Case:
    """A faulty port that agrees with its reference on `inputs` and not on `witness`.

    `call(model, *args, **kwargs)` returns one tensor. It fills whichever of `ref_call` and
    `cand_call` is left out; `cand_call` runs both `candidate` and `correct`.
    `witness_mask` covers the output's leading axes, and is true at the positions that count.
    """

    reference: Any
    candidate: Any
    correct: Any
    inputs: Any
    witness: Any
    call: Callable[..., Any] | None = None
    witness_mask: torch.Tensor | None = None
    ref_call: Callable[..., Any] | None = None
    cand_call: Callable[..., Any] | None = None

    def __post_init__(self):
        for side in ("ref_call", "cand_call"):
            if getattr(self, side) is None:
                if self.call is None:
                    raise TypeError(f"a case needs call or {side}")
                object.__setattr__(self, side, self.call)


CASES: dict[str, Callable[[], Case]] = {}


def register(build: Callable[[], Case]) -> Callable[[], Case]:
    """Add a case to `CASES` under its function's name, seeded so that every build is the same."""
    if build.__name__ in CASES:
        raise ValueError(f"two cases are named {build.__name__}")

    @functools.wraps(build)
    def seeded() -> Case:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            return build()

    CASES[build.__name__] = seeded
    return seeded


def probed(case: Case, candidate: object) -> Check:
    calls = {"ref_call": case.ref_call, "cand_call": case.cand_call}
    return Parity().probe(case.reference, candidate, inputs=case.inputs, **calls)


def run(call, model, inputs) -> torch.Tensor:
    # A copy, since some models write to their inputs.
    inputs = copy.deepcopy(inputs)
    with torch.no_grad():
        if isinstance(inputs, dict):
            return torch.as_tensor(call(model, **inputs))
        return torch.as_tensor(call(model, *(inputs if isinstance(inputs, tuple) else (inputs,))))


def relative_error(expected, actual, mask=None) -> float:
    """The norm of the difference over the norm of `expected`; infinite for another shape or NaN."""
    if expected.shape != actual.shape:
        return math.inf
    if mask is not None:
        expected, actual = expected[mask], actual[mask]
    error = float((expected.double() - actual.double()).norm() / expected.double().norm())
    return math.inf if math.isnan(error) else error


def verify(case: Case) -> None:
    """Assert that `inputs` hides the fault, `witness` shows it, and `correct` agrees on both."""
    plain = run(case.ref_call, case.reference, case.inputs)
    revealing = run(case.ref_call, case.reference, case.witness)

    def on_inputs(model):
        return relative_error(plain, run(case.cand_call, model, case.inputs))

    def on_witness(model):
        actual = run(case.cand_call, model, case.witness)
        return relative_error(revealing, actual, case.witness_mask)

    error = on_inputs(case.correct)
    assert error < AGREES, f"the correct port is off by {error:.1e} on the inputs"
    error = on_witness(case.correct)
    assert error < AGREES, f"the correct port is off by {error:.1e} on the witness"
    error = on_inputs(case.candidate)
    assert error < AGREES, f"the inputs do not hide the fault: off by {error:.1e}"
    try:
        error = on_witness(case.candidate)
    except Exception:
        # Refusing an input that the reference accepts shows the fault too.
        return
    assert error > DIFFERS, f"the witness does not show the fault: off by {error:.1e}"
