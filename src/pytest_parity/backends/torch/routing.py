"""Logs the choices that a run makes by top-k, and makes those of another run where they tie."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ...core.relative_error import SENTINEL
from ...core.tensors import Array, Tensor
from ..runs import Route, RunLog, RunOptions
from .tensors import export, unmoded

# For each function that chooses: the position of its `dim`, and whether it takes the largest.
_CHOOSERS = {
    "topk": (2, True),
    "argmax": (1, True),
    "max": (1, True),
    "argmin": (1, False),
    "min": (1, False),
    "sort": (1, False),
    "argsort": (1, False),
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
        position, largest = _CHOOSERS[name]
        given = {**dict(enumerate(args)), **kwargs}
        axis = given.get(
            position, given.get("dim", -1 if "sort" in name or name == "topk" else None)
        )
        largest = given.get(position + 1, largest) if name in ("topk", "sort") else largest
        largest = kwargs.get("largest", kwargs.get("descending", largest))
        scores, indices = args[0], result[1] if isinstance(result, tuple) else result
        ordinary = type(scores) is torch.Tensor and scores.is_floating_point() and scores.dim()
        if not ordinary or type(axis) is not int or not 0 < indices.numel() <= MAX_CHOSEN:
            return result
        kept = indices if indices.dim() == scores.dim() else indices.unsqueeze(axis)
        own = kept.movedim(axis, -1)
        with unmoded():
            rows = scores.detach().movedim(axis, -1).reshape(-1, scores.shape[axis])
            chosen = own.reshape(len(rows), -1)
            if name == "topk":  # unsorted, the order would change with the rounding
                order = rows.gather(1, chosen).sort(dim=1, descending=largest, stable=True).indices
                chosen = chosen.gather(1, order)
            chosen = self._follow(rows, chosen).reshape(own.shape).movedim(-1, axis).contiguous()
            if torch.equal(chosen, kept):
                return result
        if not isinstance(result, tuple):
            return chosen.reshape(indices.shape)
        pair = scores.gather(axis, chosen), chosen
        return type(result)([each.reshape(indices.shape) for each in pair])

    def _follow(self, scores: Any, chosen: Any) -> Any:
        corner = _standardised(export(scores[:CORNER, :CORNER]).values())
        route = self._counterpart(corner, tuple(chosen.shape), scores.shape[1])
        if route:
            theirs = torch.tensor(route.chosen.data, device=chosen.device)
            ours, others = scores.gather(1, chosen).float(), scores.gather(1, theirs).float()
            regret = torch.where(ours == others, 0, (ours - others).abs()).amax(1)
            sizes = scores.abs().float()
            scale = torch.where(sizes < SENTINEL, sizes, 0).amax(1)
            tied = regret <= self._options.slack * scale
            if chosen.shape[1] < scores.shape[1]:
                differs = chosen.sort(1).values != theirs.sort(1).values
            else:
                differs = chosen != theirs
            self._log.ties += int((tied & differs.any(1)).sum())
            chosen = torch.where(tied[:, None], theirs, chosen)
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


def _standardised(scores: Array) -> Array:
    """Each row with mean 0 and variance 1. What a mask hides counts as the lowest score."""
    scores = scores.astype(np.float64)
    real = np.abs(scores) < SENTINEL
    scores = np.where(real, scores, scores.min(1, keepdims=True, where=real, initial=0))
    scores -= scores.mean(1, keepdims=True)
    return np.asarray(scores / np.maximum(scores.std(1, keepdims=True), 1e-300), np.float32)
