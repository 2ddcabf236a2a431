"""The usual activation functions, by the names that a message gives them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from ..core.tensors import Array

# Beyond this, the normal distribution's tail is under float32's rounding.
_TAIL = 8.0
_KNOTS = 1 << 16
# A function is recognised on about this many elements.
_SAMPLE = 1021
# Of the largest result: by how much rounding may miss a function. A graph is not rerun any finer.
_IN_FLOAT32, _IN_FLOAT16 = 1e-5, 2e-3


@cache
def _normal_table() -> tuple[Array, Array]:
    """numpy has no erf, so the normal distribution is interpolated."""
    knots = np.linspace(-_TAIL, _TAIL, _KNOTS + 1)
    return knots, np.array([math.erfc(-x / math.sqrt(2)) / 2 for x in knots.tolist()])


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _leaky(slope: float) -> Callable[[Array], Array]:
    return lambda x: np.where(x > 0, x, slope * x)


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "exact GELU": lambda x: x * np.interp(x, *_normal_table()),
    "GELU's tanh form": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "quick GELU": lambda x: x * _sigmoid(1.702 * x),
    "ReLU": lambda x: np.maximum(x, 0),
    "SiLU": lambda x: x * _sigmoid(x),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "squared ReLU": lambda x: np.maximum(x, 0) ** 2,
    "hard sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard sigmoid of slope 0.2": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "hard swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "hard tanh": lambda x: np.clip(x, -1, 1),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "SELU": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "the absolute value": np.abs,
    **{f"leaky ReLU of slope {slope}": _leaky(slope) for slope in (0.01, 0.1, 0.2, 0.3)},
}

# From the names under which Keras layers take one as a setting.
BY_SETTING = {
    "sigmoid": "sigmoid",
    "tanh": "tanh",
    "relu": "ReLU",
    "gelu": "exact GELU",
    "silu": "SiLU",
    "hard_sigmoid": "hard sigmoid",
    "elu": "ELU",
    "relu6": "ReLU6",
}
# To the names that a config has for them.
IN_CONFIGS = {name: setting for setting, name in BY_SETTING.items()} | {
    "GELU's tanh form": "gelu_new",
    "quick GELU": "quick_gelu",
    "squared ReLU": "relu2",
    "Mish": "mish",
}


def spread_over(x: Array) -> Array:
    """The flat indices of enough elements to tell the functions apart."""
    return np.arange(0, x.size, max(1, x.size // _SAMPLE))


def which(x: Array, y: Array, sample: Array | None = None) -> str | None:
    """The function that takes `x` to `y`."""
    if sample is None:
        # With the extremes, since ReLU6 differs from ReLU only there.
        sample = np.append(spread_over(x), [x.argmin(), x.argmax()])
    is_half = np.float16 in (x.dtype, y.dtype)
    x, y = x.flat[sample].astype(np.float64), y.flat[sample].astype(np.float64)
    misses = {name: np.abs(function(x) - y) for name, function in FUNCTIONS.items()}
    # In float16, the two GELUs are closer than one rounding, and only all the values tell which.
    size_of = np.linalg.norm if is_half else np.max
    best = min(misses, key=lambda name: np.nan_to_num(size_of(misses[name]), nan=np.inf))
    rounding = (_IN_FLOAT16 if is_half else _IN_FLOAT32) * np.abs(y).max()
    changes_something = np.abs(x - y).max() > rounding  # ReLU would fit any positive tensor
    if misses[best].max() <= rounding and changes_something:
        return best
    slope = float(y[x.argmin()] / x.min())
    if 0 < slope < 1 and np.allclose(_leaky(slope)(x), y, rtol=1e-5):
        return f"leaky ReLU of slope {slope:.4g}"
    return None


def apply(name: str, x: Array) -> Array:
    """The function that `which` has named. One that is not listed ends in its slope."""
    function = FUNCTIONS.get(name) or _leaky(float(name.rpartition(" ")[2]))
    return function(x.astype(np.float64))
