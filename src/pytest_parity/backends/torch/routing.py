"""Logs the choices that a run makes by top-k, and makes those of another run where they tie."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ...core.tensors import Array, Tensor
from ...core.thresholds import SENTINEL
from ..runs import Route, RunLog, RunOptions
from .tensors import export, unmoded


class _AxisArgument(NamedTuple):
    position: int
    default: int | None  # with None, the function works on all elements at once


# The functions that choose, each with its argument `dim`.
_CHOOSERS = {
    "topk": _AxisArgument(2, -1),
    "argmax": _AxisArgument(1, None),
    "max": _AxisArgument(1, None),
    "argmin": _AxisArgument(1, None),
    "min": _AxisArgument(1, None),
    "sort": _AxisArgument(1, -1),
    "argsort": _AxisArgument(1, -1),
}
# More chosen indices than this are a sorted vocabulary, and no routing.
MAX_CHOSEN = 1 << 22
# The rows and columns of the scores by which the same call is known in another run.
CORNER = 64
# Standardised scores of unrelated calls are 1.4 apart, and logits and their softmax about 0.5.
RELATED = 0.8


class Routing(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, options: RunOptions, log: RunLog) -> None:
        super().__init__()
        self._options, self._log = options, log
        # The rest of a compiled model stays compiled.
        compiling = "torch._dynamo" in sys.modules
        self._routed = torch._dynamo.disable(self._route) if compiling else self._route

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name not in _CHOOSERS or not args:
            return result
        return self._routed(name, args, kwargs or {}, result)

    def _route(self, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        """The result of one call that chooses, or the same with another run's choices."""
        scores = args[0]
        has_values = isinstance(result, tuple)
        indices = result[1] if has_values else result
        axis = _argument(args, kwargs, _CHOOSERS[name].position, "dim", _CHOOSERS[name].default)
        if not _may_be_routing(scores, indices, axis):
            return result
        before = indices if indices.dim() == scores.dim() else indices.unsqueeze(axis)
        axis_last = before.movedim(axis, -1)
        with unmoded():
            rows = scores.detach().movedim(axis, -1).reshape(-1, scores.shape[axis])
            chosen = axis_last.reshape(len(rows), -1)
            if name == "topk":  # unsorted, the order would change with the rounding
                chosen = _by_score(rows, chosen, _argument(args, kwargs, 3, "largest", True))
            chosen = self._follow(rows, chosen)
            after = chosen.reshape(axis_last.shape).movedim(-1, axis).contiguous()
            if torch.equal(after, before):
                return result
        if not has_values:
            return after.reshape(indices.shape)
        values = scores.gather(axis, after)
        return type(result)([values.reshape(indices.shape), after.reshape(indices.shape)])

    def _follow(self, scores: Any, chosen: Any) -> Any:
        """Logs a choice in each row. Where it ties with the other run's, that one is made."""
        corner = _standardised(export(scores[:CORNER, :CORNER]).values())
        route = self._counterpart(corner, tuple(chosen.shape), scores.shape[1])
        if route:
            wanted = torch.tensor(route.chosen.data, device=chosen.device)
            is_tied = _rows_that_tie(scores, chosen, wanted, self._options.slack)
            self._log.ties += int((is_tied & _rows_that_differ(scores, chosen, wanted)).sum())
            chosen = torch.where(is_tied[:, None], wanted, chosen)
        self._log.routes.append(Route(Tensor.of(corner), export(chosen).copy(), scores.shape[1]))
        return chosen

    def _counterpart(self, corner: Array, shape: tuple[int, ...], width: int) -> Route | None:
        """By value, since the two runs need not make the same calls."""
        alike = [
            route
            for route in self._options.routes or ()
            if route.width == width and route.chosen.shape == shape
        ]
        if not alike:
            return None
        apart = np.square(np.stack([route.scores.data for route in alike]) - corner).mean((1, 2))
        return alike[int(apart.argmin())] if apart.min() < RELATED**2 else None


def _argument(args: Any, kwargs: Any, position: int, name: str, default: Any) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def _may_be_routing(scores: Any, indices: Any, axis: Any) -> bool:
    if type(scores) is not torch.Tensor or not scores.is_floating_point() or not scores.dim():
        return False
    # `max(x)` has no axis, and `max(x, y)` has a tensor in its place.
    return type(axis) is int and 0 < indices.numel() <= MAX_CHOSEN


def _by_score(scores: Any, chosen: Any, descending: bool) -> Any:
    order = scores.gather(1, chosen).sort(dim=1, descending=descending, stable=True).indices
    return chosen.gather(1, order)


def _rows_that_tie(scores: Any, chosen: Any, wanted: Any, slack: float) -> Any:
    """Where the two choices have the same scores, to within `slack` of the row's largest."""
    chosen_scores = scores.gather(1, chosen).float()
    wanted_scores = scores.gather(1, wanted).float()
    # Two masked scores of -inf are equal, though their difference is NaN.
    apart = torch.where(chosen_scores == wanted_scores, 0, (chosen_scores - wanted_scores).abs())
    sizes = scores.abs().float()
    largest = torch.where(sizes < SENTINEL, sizes, 0).amax(1)
    return apart.amax(1) <= slack * largest


def _rows_that_differ(scores: Any, chosen: Any, wanted: Any) -> Any:
    """The order counts only where every index is chosen, as in a sort."""
    if chosen.shape[1] < scores.shape[1]:
        chosen, wanted = chosen.sort(1).values, wanted.sort(1).values
    return (chosen != wanted).any(1)


def _standardised(scores: Array) -> Array:
    """Each row with mean 0 and variance 1. What a mask hides counts as the lowest score."""
    scores = scores.astype(np.float64)
    real = np.abs(scores) < SENTINEL
    scores = np.where(real, scores, scores.min(1, keepdims=True, where=real, initial=0))
    scores -= scores.mean(1, keepdims=True)
    return np.asarray(scores / np.maximum(scores.std(1, keepdims=True), 1e-300), np.float32)
