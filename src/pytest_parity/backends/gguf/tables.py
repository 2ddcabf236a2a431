"""On a CPU, ggml looks GELU up in a table of float16. An exact run computes it in its place."""

from __future__ import annotations

import math
from typing import Callable

import numpy as np

from ...core.tensors import Array
from ...core.thresholds import GGML_TABLE_ERROR
from .ggml import GgmlNode


def _tanh_form(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))


def _sigmoid_form(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + np.tanh(0.851 * x)))


def _erf_form(x: Array) -> Array:
    erf = np.vectorize(math.erf, [float])
    return np.asarray(0.5 * x * (1 + erf(x / math.sqrt(2))))


TABLED = {
    "GELU": _tanh_form,
    "GEGLU": _tanh_form,
    "GELU_QUICK": _sigmoid_form,
    "GEGLU_QUICK": _sigmoid_form,
}


class Untabled:
    """An observer, around another. A result is replaced only by one that it is a rounding of."""

    def __init__(self, inner: Callable[[GgmlNode, bool], bool] | None, exact_gelu: bool) -> None:
        """With `exact_gelu`, the error function takes the place of its approximation by tanh."""
        self._inner = inner
        self._forms = {**TABLED, "GELU": _erf_form, "GEGLU": _erf_form} if exact_gelu else TABLED
        self._exact: Array | None = None

    def __call__(self, node: GgmlNode, before: bool) -> bool:
        if not before and self._exact is not None:
            result, exact = node.array(), self._exact
            if np.abs(result - exact).max() <= GGML_TABLE_ERROR * np.abs(exact).max():
                result[...] = exact
        if self._inner:
            self._inner(node, before)
        form = self._forms.get(node.operation) if before else None
        self._exact = _computed(node, form) if form else None
        return True


def _computed(node: GgmlNode, form: Callable[[Array], Array]) -> Array:
    """Before the node runs, since it may write over its source."""
    parts = [source.array().astype(np.float64) for source in node.sources]
    if node.operation.startswith("GEGLU") and len(parts) == 1:  # the gate is half of its source
        parts = np.split(parts[0], 2, axis=-1)
        is_swapped = node.parameters[1] != 0
        if is_swapped:
            parts.reverse()
    activated = form(parts[0])
    return np.asarray(activated * parts[1]) if len(parts) > 1 else activated
