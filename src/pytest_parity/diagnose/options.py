"""One option of a stock call: a rule for edges, or the amounts of a padding.

Unlike the search of edits, these need no call of the reference's to take a value from.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..backends.programs import Op
from ..verdict.causes import Cause
from .calls import ArgumentKey, is_window
from .fault import Fault, Idea, Repair
from .words import at

# The last calls of a segment whose options are tried.
MAX_CALLS = 4


class CallOption(NamedTuple):
    calls: tuple[str, ...]  # how their names start
    name: str
    default: Any
    values: tuple[Any, ...]
    cause: Cause


_RESIZING = ("nearest", "nearest-exact", "linear", "bilinear", "bicubic", "area")
_FILLING = ("constant", "reflect", "replicate", "circular")
OPTIONS = (
    CallOption(("group_norm",), "num_groups", None, (32, 16, 8, 4, 2, 1), "layout"),
    CallOption(("interpolate",), "align_corners", None, (True, False), "shift"),
    CallOption(("interpolate",), "mode", "nearest", _RESIZING, "shift"),
    CallOption(("interpolate",), "antialias", False, (True, False), "shift"),
    CallOption(("UpSampling", "Resizing"), "interpolation", None, _RESIZING, "shift"),
    CallOption(("grid_sample",), "align_corners", None, (True, False), "shift"),
    CallOption(("avg_pool",), "count_include_pad", True, (True, False), "padding"),
    CallOption(("pad",), "mode", "constant", _FILLING, "padding"),
)
_OF_A_CONVOLUTION = ("stride", "padding", "dilation")
_OF_A_POOLING = ("kernel_size", "stride", "padding")
_KERAS_TO_TORCH = {"dilation_rate": "dilation", "strides": "stride", "pool_size": "kernel_size"}
# From the amounts before and after on one axis, to what they may have to be.
_MARGINS: tuple[Callable[[int, int], tuple[int, int]], ...] = (
    lambda a, b: (max(a, b), max(a, b)),  # even, where Keras's "same" is not
    lambda a, b: ((a + b) // 2, (a + b + 1) // 2),  # centred
    lambda a, b: (a + b, 0),  # causal
    lambda a, b: (b, a),
    lambda a, b: (a - 1, b),
    lambda a, b: (a - 1, b + 1),
    lambda a, b: (a + 1, b - 1),
)


def other_option(fault: Fault) -> Iterator[Idea]:
    for option in OPTIONS:
        calls = [op for op in fault.calls if op.name.startswith(option.calls)]
        for op in calls[-MAX_CALLS:]:
            key = op.key(option.name)
            cand = op.arguments.get(key, option.default)
            for ref in option.values:
                if ref != cand:
                    message = f"{op.name}{at(op)} has {option.name}={cand!r}, and needs {ref!r}"
                    yield Repair({op: {key: ref}}, option.cause, message)


def other_window(fault: Fault) -> Iterator[Idea]:
    """A convolution or a pooling, given what the reference's layer states."""
    if fault.site is None:
        return
    settings = fault.site.ref_settings()
    stated = {_KERAS_TO_TORCH.get(name, name): value for name, value in settings.items()}
    for op in filter(is_window, fault.calls[-MAX_CALLS:]):
        changes, words = {}, []
        for name, key in _window_arguments(op).items():
            torch_name = _KERAS_TO_TORCH.get(name, name)
            if torch_name in stated and op.arguments.get(key) != stated[torch_name]:
                changes[key] = stated[torch_name]
                words.append(f"{name}={stated[torch_name]}")
        if changes:
            yield Repair({op: changes}, "shift", f"{op.name}{at(op)} needs {', '.join(words)}")


def _window_arguments(op: Op) -> dict[str, ArgumentKey]:
    """By their names in the call's own framework."""
    if op.shape is None:  # a Keras layer, whose padding is no number
        return {name: name for name in _KERAS_TO_TORCH if name in op.arguments}
    names = _OF_A_CONVOLUTION if "conv" in op.name.lower() else _OF_A_POOLING
    return {name: op.key(name) for name in names}


def other_margins(fault: Fault) -> Iterator[Idea]:
    for op in fault.calls_named("pad")[-MAX_CALLS:]:
        cand = tuple(op.argument("pad"))
        for ref in dict.fromkeys(_on_every_padded_axis(rule, cand) for rule in _MARGINS):
            if ref != cand:
                message = f"pad{at(op)} adds {cand}, and must add {ref}"
                yield Repair({op: {op.key("pad"): ref}}, "shift", message)


def _on_every_padded_axis(
    rule: Callable[[int, int], tuple[int, int]], amounts: tuple[int, ...]
) -> tuple[int, ...]:
    changed: list[int] = []
    for before, after in zip(amounts[::2], amounts[1::2]):
        changed += rule(before, after) if before or after else (before, after)
    return tuple(changed)
