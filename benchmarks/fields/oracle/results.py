"""Turns what a library returns into plain data, and measures how far two results are apart."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import torch
from transformers import Cache

# In float32, another order of summing stays under this. See `_array_distance` for the scale.
ROUNDING = 1e-5


def plain(result):
    """Dicts, lists, arrays and scalars. A cache is left out, since it only saves time."""
    if isinstance(result, torch.Tensor):
        if result.is_floating_point():
            result = result.double()
        return result.numpy()
    if isinstance(result, Mapping):
        return {key: plain(part) for key, part in result.items() if not isinstance(part, Cache)}
    if isinstance(result, list | tuple):
        return [plain(part) for part in result]
    return result


def distance(expected, actual) -> float:
    """The largest relative difference between floats, or infinity if anything else differs."""
    if type(expected) is not type(actual):
        return math.inf
    if isinstance(expected, dict):
        if expected.keys() != actual.keys():
            return math.inf
        return max((distance(expected[key], actual[key]) for key in expected), default=0.0)
    if isinstance(expected, list):
        if len(expected) != len(actual):
            return math.inf
        return max(map(distance, expected, actual), default=0.0)
    if isinstance(expected, np.ndarray | np.floating | float):
        return _array_distance(np.asarray(expected), np.asarray(actual))
    return 0.0 if expected == actual else math.inf


def _array_distance(expected: np.ndarray, actual: np.ndarray) -> float:
    if expected.shape != actual.shape or expected.dtype != actual.dtype:
        return math.inf
    is_float = expected.dtype.kind == "f"
    if np.array_equal(expected, actual, equal_nan=is_float):
        return 0.0
    if not is_float:
        return math.inf
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(actual)):
        return math.inf
    expected, actual = expected[finite], actual[finite]
    # Beside each element's own size stands the median, since a banned token's score is huge.
    scale = np.abs(expected) + np.median(np.abs(expected)) + np.finfo(np.float32).tiny
    return float(np.max(np.abs(expected - actual) / scale))
