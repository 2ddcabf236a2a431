"""Run a port end to end, with none of the product's checks."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from benchmarks.faults.case import Port


def as_tensors(port: Port) -> tuple[torch.Tensor, ...]:
    return tuple(torch.tensor(value) for value in port.inputs)


def reference_output(port: Port) -> np.ndarray:
    with torch.no_grad():
        return _compared(port, port.ref_call(port.reference, *as_tensors(port)))


def raw_candidate_output(port: Port) -> Any:
    in_torch = isinstance(port.candidate, torch.nn.Module)
    inputs = as_tensors(port) if in_torch else [value.copy() for value in port.inputs]
    with torch.no_grad():
        return port.cand_call(port.candidate, *inputs)


def candidate_output(port: Port) -> np.ndarray:
    return _compared(port, raw_candidate_output(port))


def _compared(port: Port, output: Any) -> np.ndarray:
    values = np.asarray(output.double() if torch.is_tensor(output) else output, dtype=np.float64)
    return values if port.mask is None else values[port.mask]
