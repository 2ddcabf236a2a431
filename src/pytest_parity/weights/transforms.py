"""Two weights that another model may hold as one: an LSTM's biases, and weight norm's parts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from ..core.modules import Weight
from ..core.names import normal
from ..core.tensors import Array
from ..formats.checkpoint import Entry

Named = TypeVar("Named", Weight, Entry)
SUM, FOLD = "summed", "weight norm"


def norm_like(gain_shape: Sequence[int], direction: Array) -> Array:
    """The norm of `direction` over the axes that a weight norm's gain does not keep."""
    axes = tuple(i for i in range(direction.ndim) if not gain_shape or gain_shape[i] == 1)
    squares = np.square(direction, dtype=np.float64).sum(axes, keepdims=True)
    return np.asarray(np.sqrt(squares).reshape(gain_shape))


def fold_weight_norm(gain: Array, direction: Array) -> Array:
    return np.asarray(direction * (gain / norm_like(gain.shape, direction)))


COMBINE: dict[str, Callable[[Array, Array], Array]] = {SUM: operator.add, FOLD: fold_weight_norm}


def combinable(weights: Iterable[Named]) -> Iterator[tuple[str, Named, Named]]:
    """Going by their names: how two are combined, and the two as `COMBINE` takes them."""
    by_name = {normal(weight.name): weight for weight in weights}
    for name, first in by_name.items():
        second = by_name.get(name[:-2] + "_v")
        if name.endswith("_g") and second and _is_gain(first.shape, second.shape):
            yield FOLD, first, second
        second = by_name.get(name.replace("bias_ih", "bias_hh"))
        if "bias_ih" in name and second and second.shape == first.shape:
            yield SUM, first, second


def _is_gain(gain: tuple[int, ...], direction: tuple[int, ...]) -> bool:
    return len(gain) in (0, len(direction)) and all(n in (1, m) for n, m in zip(gain, direction))
