"""What a pair is, the registry of pairs, and the test of a conversion."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pytest_parity import UsageError, transfer

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Pair:
    """Two implementations of one function, each with its own random weights."""

    source: Any
    target: Any
    inputs: Any
    other_inputs: Any  # to judge a conversion on values that it has not seen
    ref_call: Callable[..., Any]
    cand_call: Callable[..., Any]
    by_hand: Callable[[Any, Any], None]  # proves that a conversion exists


PAIRS: dict[str, Callable[[], Pair]] = {}


def register(build: Callable[[], Pair]) -> Callable[[], Pair]:
    """Add `build` to PAIRS under its name, seeded so that every build is the same."""

    @functools.wraps(build)
    def seeded() -> Pair:
        torch.manual_seed(0)
        np.random.seed(0)
        return build()

    PAIRS[build.__name__] = seeded
    return seeded


def run(model: Any, call: Callable[..., Any], inputs: Any) -> np.ndarray:
    """Run `model` once, giving `call` the inputs as tensors of the model's framework."""
    if isinstance(model, torch.nn.Module):
        tensor = torch.tensor
    elif any(base.__module__.startswith("keras.") for base in type(model).__mro__):
        from keras.ops import convert_to_tensor as tensor
    else:
        from jax.numpy import asarray as tensor

    with torch.no_grad():
        if isinstance(inputs, dict):
            output = call(model, **{name: tensor(np.asarray(x)) for name, x in inputs.items()})
        else:
            args = inputs if isinstance(inputs, tuple) else (inputs,)
            output = call(model, *(tensor(np.asarray(x)) for x in args))
    return np.asarray(output).astype(np.float64)


def error(pair: Pair, inputs: Any) -> float:
    """The norm of the difference between the two outputs, relative to the source's."""
    expected = run(pair.source, pair.ref_call, inputs)
    actual = run(pair.target, pair.cand_call, inputs)
    if expected.shape != actual.shape:
        return float("inf")
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def agrees(pair: Pair) -> bool:
    """Whether both sides give the same output on `inputs` and on `other_inputs`."""
    return all(error(pair, inputs) < TOLERANCE for inputs in (pair.inputs, pair.other_inputs))


def converted(pair: Pair) -> tuple[str, str]:
    calls = {"ref_call": pair.ref_call, "cand_call": pair.cand_call}
    try:
        result = transfer(pair.source, pair.target, inputs=pair.inputs, **calls)
    except UsageError as refusal:
        return "refused", str(refusal)
    return "converted" if agrees(pair) else "WRONG", str(result)
