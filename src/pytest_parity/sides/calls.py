"""Slips in how a side is to be called, which would otherwise show as a bare TypeError."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from ..errors import UsageError
from .inputs import Inputs
from .models import as_model
from .side import Side

NO_INPUTS = "no inputs: call parity.inputs(...) or pass inputs="


def check_call(name: str, call: Any, inputs: Inputs) -> None:
    """Refuse a function that cannot be called as `call(model, *args, **kwargs)`."""
    __tracebackhide__ = True
    signature = _signature(call)
    if signature is None or _fits(signature.bind, None, *inputs.args, **inputs.kwargs):
        return
    if inputs.is_empty and _fits(signature.bind_partial, None):
        raise UsageError(NO_INPUTS)
    given = ["model"]
    given += ["input" for _ in inputs.args]
    given += [f"{keyword}=" for keyword in inputs.kwargs]
    raise UsageError(
        f"{name} takes (model, *inputs), as in {name}=lambda m, x: m(x); here it is given "
        f"({', '.join(given)}), and its parameters are ({', '.join(signature.parameters)})"
    )


def lacks_inputs(side: Side) -> bool:
    """Whether a side that raised was given nothing, and is a model or has a required parameter."""
    if not side.inputs.is_empty:
        return False
    signature = _signature(side.function)
    if signature is None:
        return as_model(side.function) is not None
    return not _fits(signature.bind)


def _signature(function: Any) -> inspect.Signature | None:
    """Of plain Python code only. A decorator may supply arguments, so it is not looked through."""
    inner = function.func if isinstance(function, partial) else function
    if not (inspect.isfunction(inner) or inspect.ismethod(inner)):
        return None
    try:
        return inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return None


def _fits(bind: Callable[..., object], /, *args: Any, **kwargs: Any) -> bool:
    try:
        bind(*args, **kwargs)
    except TypeError:
        return False
    return True
