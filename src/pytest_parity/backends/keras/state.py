"""Running Keras code without leaving a trace."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, ContextManager, Iterator

from .tensors import copy


def running(upcast_from: str | None) -> ContextManager[None]:
    return nullcontext()  # a Keras layer casts to its own dtype, so it cannot be upcast


def keeping_rng() -> ContextManager[None]:
    return nullcontext()  # the seeds are variables of the model


def keeping_state(model: Any) -> ContextManager[None]:
    return _keeping(model.variables)


def resetting(model: Any) -> ContextManager[None]:
    return _keeping([v for v in model.variables if not v.name.startswith("seed_generator_state")])


@contextmanager
def _keeping(variables: Any) -> Iterator[None]:
    """Moving statistics, recurrent states and seeds change when a layer is called to train."""
    mutable = [v for v in variables if not v.trainable and len(v.shape) <= 2]
    saved = [(variable, copy(variable)) for variable in mutable]
    try:
        yield
    finally:
        for variable, values in saved:
            variable.assign(values)
