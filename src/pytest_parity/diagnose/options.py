"""One option of a stock call: a rule for edges, or the amounts of a padding.

Unlike the search of edits, these need no call of the reference's to take a value from.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..verdict.causes import Cause
from .fault import Fault, Idea, Repair
from .fitting import at
from .shift import is_window

# The last calls of a segment whose options are tried.
MAX_CALLS = 4


class Option(NamedTuple):
    calls: tuple[str, ...]  # how their names start
    name: str
    default: Any
    values: tuple[Any, ...]
    cause: Cause


_RESIZING = ("nearest", "nearest-exact", "linear", "bilinear", "bicubic", "area")
OPTIONS = (
    Option(("group_norm",), "num_groups", None, (32, 16, 8, 4, 2, 1), "layout"),
    Option(("interpolate",), "align_corners", None, (True, False), "shift"),
    Option(("interpolate",), "mode", "nearest", _RESIZING, "shift"),
    Option(("interpolate",), "antialias", False, (True, False), "shift"),
    Option(("UpSampling", "Resizing"), "interpolation", None, _RESIZING, "shift"),
    Option(("grid_sample",), "align_corners", None, (True, False), "shift"),
    Option(("avg_pool",), "count_include_pad", True, (True, False), "padding"),
    Option(
        ("pad",), "mode", "constant", ("constant", "reflect", "replicate", "circular"), "padding"
    ),
)
_CONVOLUTION, _POOLING = ("stride", "padding", "dilation"), ("kernel_size", "stride", "padding")
_KERAS = {"dilation_rate": "dilation", "strides": "stride", "pool_size": "kernel_size"}


def other_option(fault: Fault) -> Iterator[Idea]:
    ops = fault.program.ops if fault.program else []
    for option in OPTIONS:
        for op in [op for op in ops if op.name.startswith(option.calls)][-MAX_CALLS:]:
            key = op.key(option.name)
            cand = op.arguments.get(key, option.default)
            for ref in (value for value in option.values if value != cand):
                message = f"{op.name}{at(op)} has {option.name}={cand!r}, and needs {ref!r}"
                yield Repair({op: {key: ref}}, option.cause, message)


def other_window(fault: Fault) -> Iterator[Idea]:
    """A convolution or a pooling, given what the reference's layer states."""
    site, program = fault.site, fault.program
    if site is None or program is None:
        return
    stated = {_KERAS.get(name, name): value for name, value in site.settings().items()}
    for op in filter(is_window, program.ops[-MAX_CALLS:]):
        names = _CONVOLUTION if "conv" in op.name.lower() else _POOLING
        keys = {name: op.key(name) for name in names}
        if op.shape is None:  # a Keras layer, whose padding is no number
            keys = {_KERAS[key]: key for key in _KERAS if key in op.arguments}
        wrong = {
            name: key
            for name, key in keys.items()
            if name in stated and op.arguments.get(key) != stated[name]
        }
        if wrong:
            ref = ", ".join(
                f"{key if op.shape is None else name}={stated[name]}" for name, key in wrong.items()
            )
            edits = {op: {key: stated[name] for name, key in wrong.items()}}
            yield Repair(edits, "shift", f"{op.name}{at(op)} needs {ref}")


def other_margins(fault: Fault) -> Iterator[Idea]:
    for op in fault.program.named("pad")[-MAX_CALLS:] if fault.program else ():
        cand = tuple(op.argument("pad"))
        for ref in _margins(cand):
            message = f"pad{at(op)} adds {cand}, and must add {ref}"
            yield Repair({op: {op.key("pad"): ref}}, "shift", message)


def _margins(now: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Even, all before, the other way round, or moved by one: on every axis that is padded."""
    sides = list(zip(now[::2], now[1::2]))
    rules = (
        lambda a, b: (max(a, b), max(a, b)),
        lambda a, b: ((a + b) // 2, (a + b + 1) // 2),
        lambda a, b: (a + b, 0),
        lambda a, b: (b, a),
        lambda a, b: (a - 1, b),
        lambda a, b: (a - 1, b + 1),
        lambda a, b: (a + 1, b - 1),
    )
    found = (
        tuple(itertools.chain(*(rule(*side) if any(side) else side for side in sides)))
        for rule in rules
    )
    return [each for each in dict.fromkeys(found) if each != now]
