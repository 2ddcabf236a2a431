"""Tells when two sides agree only because they run one and the same thing."""

from __future__ import annotations

from types import MethodType
from typing import Any

import numpy as np

from .discovery import models_in
from .proxy import Proxy
from .side import Side


def sameness(reference: Side, candidate: Side) -> tuple[str, ...]:
    """A note, if the sides are one callable or run one model."""
    if _is_same(reference.function, candidate.function):
        return ("both sides are the very same callable",)
    ref, cand = (models_in(side.function) or _natives(side) for side in (reference, candidate))
    if len(ref) == len(cand) == 1 and _is_same(ref[0], cand[0]):
        return ("both sides run the very same model",)
    return ()


def shared_memory(reference: Side, candidate: Side) -> tuple[str, ...]:
    """A note, if the two models hold the very same weights, as a shallow copy does."""
    ref, cand = (side.models[0].memory() for side in (reference, candidate))
    if ref is not None and cand is not None and np.may_share_memory(ref, cand):
        return ("the two models share weights in memory, so a change to one is a change to both",)
    return ()


def runs_model_of(side: Side, other: Side) -> bool:
    """Whether a side's function reaches for the model that the other side is given."""
    return any(_is_given(model, other) for model in models_in(side.function))


def runs_another_model(side: Side) -> bool:
    """Whether a side's function reaches for a model that is no part of the one it is given."""
    return not all(_is_given(model, side) for model in models_in(side.function))


def _natives(side: Side) -> list[Any]:
    return [model.native for model in side.models]


def _is_given(model: Any, side: Side) -> bool:
    return any(_is_same(model, native) for native in _natives(side))


def _is_same(first: Any, second: Any) -> bool:
    # A method or a proxy is a new object each time that it is asked for.
    return first is second or (isinstance(first, (MethodType, Proxy)) and first == second)
