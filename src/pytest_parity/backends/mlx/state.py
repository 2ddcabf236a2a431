"""What a run of MLX code may change, and a run in float64."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Iterator

import mlx.core as mx
from mlx import nn

from ...core.tensors import HALF
from ...core.trees import leaves
from ..introspection import patched
from . import quantised
from .structure import SNAPSHOTS, every_array
from .tensors import FLOATS

_eager = [0]  # how many callers need compiling to be off


@contextmanager
def eagerly() -> Iterator[None]:
    """Inside `mx.compile`, an array has no values."""
    _eager[0] += 1
    mx.disable_compile()
    try:
        yield
    finally:
        _eager[0] -= 1
        if not _eager[0]:
            mx.enable_compile()


@contextmanager
def keeping_rng() -> Iterator[None]:
    state: Any = mx.random.state
    key = mx.array(state[0])
    try:
        yield
    finally:
        state[0][...] = key


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    mx.random.seed(seed)
    yield


@contextmanager
def keeping_state(model: Any) -> Iterator[None]:
    """A second handle on an array keeps its values, with no copy."""
    kept = [(entry, entry.value) for entry in every_array(model).values()]
    SNAPSHOTS.append({id(array): mx.array(array) for _, array in kept})
    try:
        yield
    finally:
        values = SNAPSHOTS.pop()
        for entry, array in kept:
            array[...] = values[id(array)]
            entry.put(array)


@contextmanager
def in_float32(model: Any) -> Iterator[None]:
    kept = [(entry, entry.value) for entry in every_array(model).values()]
    try:
        for entry, array in kept:
            if mx.issubdtype(array.dtype, mx.floating):
                entry.put(mx.array(array.astype(FLOATS["float32"])))
        with quantised.with_exact_inputs():
            yield
    finally:
        for entry, array in kept:
            entry.put(array)


def evaluate(output: Any) -> None:
    mx.eval([leaf for leaf in leaves(output).values() if isinstance(leaf, mx.array)])


def widened(value: Any) -> Any:
    is_float = isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)
    return value.astype(FLOATS["float64"]) if is_float else value


@contextmanager
def running(upcast_from: str | None) -> Iterator[None]:
    """Each weight is widened as it is read, and the rest follows by promotion.

    `mx.fast.rope` and the experts' product keep float32's accuracy.
    """
    with ExitStack() as stack:
        stack.enter_context(quantised.with_global_scales())
        if upcast_from:
            stack.enter_context(eagerly())
            stack.enter_context(mx.stream(mx.cpu))  # Metal has no float64
            # In a float32 model a cast to 16 bits is part of the logic, and perhaps the fault.
            widened_dtypes = ["float32", *HALF] if upcast_from in HALF else ["float32"]
            for name in widened_dtypes:
                stack.enter_context(patched(mx, name, FLOATS["float64"]))
            stack.enter_context(patched(mx, "gather_mm", partial(_in_float32, mx.gather_mm)))
            stack.enter_context(patched(mx.fast, "rms_norm", _rms_norm))
            stack.enter_context(patched(mx.fast, "layer_norm", _layer_norm))
            stack.enter_context(_reading_in_float64())
            stack.enter_context(quantised.in_float64())
        yield


def _rms_norm(x: Any, weight: Any, eps: float, **_: Any) -> Any:
    """The fast kernel sums in float32 whatever it is given, which is noisy in a wide layer."""
    x = widened(x)
    normalised = x * mx.rsqrt((x * x).mean(-1, keepdims=True) + eps)
    return normalised if weight is None else normalised * weight


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float, **_: Any) -> Any:
    x = widened(x)
    scaled = _rms_norm(x - x.mean(-1, keepdims=True), weight, eps)
    return scaled if bias is None else scaled + bias


def _in_float32(product: Any, a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    single = FLOATS["float32"]
    return widened(product(a.astype(single), b.astype(single), *args, **kwargs))


@contextmanager
def _reading_in_float64() -> Iterator[None]:
    if "__getitem__" in vars(nn.Module):  # a run within a run
        yield
        return
    attribute = nn.Module.__getattr__
    nn.Module.__getattr__ = lambda module, key: widened(attribute(module, key))
    nn.Module.__getitem__ = lambda module, key: widened(dict.__getitem__(module, key))
    try:
        yield
    finally:
        nn.Module.__getattr__ = attribute
        del nn.Module.__getitem__
