"""Checks a case and its answer, without the product.

A pair of torch models that nearly agrees is built again with every float32 made float64, casts
inside the libraries too. A correct pair must then agree to 1e-10, and a faulty one must not.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import get_args

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from benchmarks.independent.calls import to_numpy
from benchmarks.independent.case import Case
from pytest_parity.verdict.causes import Cause


class Widened(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wide(value):
            return torch.float64 if value is torch.float32 else value

        kwargs = kwargs or {}
        if function is torch.Tensor.view:  # a checkpoint's bytes are read as they are
            return function(*args, **kwargs)
        if function is torch.Tensor.float:
            function = torch.Tensor.double
        return function(*map(wide, args), **{key: wide(value) for key, value in kwargs.items()})


def problems(name: str, build: Callable[[], Case]) -> Iterator[str]:
    case = build()
    error = output_error(case)
    in_16_bits = "bf16" in name
    if name.startswith("clean-") == bool(case.faults):
        yield "the name and the faults disagree"
    if not case.faults and not error < (1e-1 if in_16_bits else 1e-5):
        yield f"a correct port differs by {error:.1e}, which is more than rounding"
    if _is_torch(case.reference) and _is_torch(case.candidate) and not in_16_bits and error < 1e-4:
        wide = _error_in_float64(build, case.inputs)
        if (wide < 1e-10) == bool(case.faults):
            yield f"the error in float64 is {wide:.1e}"
    elif case.faults and error < 5e-6:
        yield "the fault is lost in rounding"
    yield from _unknown_names(case)


def output_error(case: Case) -> float:
    """Relative, over the positions that count."""
    ref = _run(case.ref_call, case.reference, case.inputs)
    cand = _run(case.cand_call, case.candidate, case.inputs)
    assert ref.shape == cand.shape
    assert np.isfinite(ref).all()
    if case.mask is not None:
        ref, cand = ref[case.mask], cand[case.mask]
    return float(np.linalg.norm(cand - ref) / np.linalg.norm(ref))


def _run(call, model, inputs):
    torch.manual_seed(0)
    with torch.no_grad():
        return to_numpy(call(model, *inputs))


def _is_torch(model):
    return isinstance(model, torch.nn.Module)


def _error_in_float64(build, inputs):
    torch.set_default_dtype(torch.float64)
    try:
        with Widened():
            case = build()
            case.inputs = inputs
            case.reference.double()
            case.candidate.double()
            return output_error(case)
    finally:
        torch.set_default_dtype(torch.float32)


def _unknown_names(case):
    for fault in case.faults:
        yield from (f"no cause {cause}" for cause in fault.causes if cause not in get_args(Cause))
        if _is_torch(case.candidate):
            modules = dict(case.candidate.named_modules(remove_duplicate=False))
            names = {*modules, *case.candidate.state_dict()}
            yield from (f"no place {place}" for place in fault.places if place not in names)
