"""The usual mistakes in the arguments of a stock call, as a table of edits.

Unlike the search in `edits.py`, these take no value from a call of the reference's, so they also
serve a recording or another framework. To add a mistake, add a row to `EDITS`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..backends.programs import Edits, Op, is_literal
from ..verdict.causes import Cause
from .calls import shape_of
from .fault import Fault, Idea, Repair
from .fitting import fit
from .words import as_written, at

# Of a segment's calls that a row is for, the last so many are tried.
MAX_CALLS = 4

Arguments = dict[str, Any]  # by name; they are changed together
Tries = Callable[[Fault, Op], Iterable[Arguments]]


class ArgumentEdit(NamedTuple):
    calls: str  # a pattern for the start of their names
    tries: Tries
    cause: Cause
    remark: str = ""  # where the names and the values do not explain themselves


def other_arguments(fault: Fault) -> Iterator[Idea]:
    for edit in EDITS:
        calls = [op for op in fault.calls if re.match(edit.calls, op.name)]
        for op in calls[-MAX_CALLS:]:
            for arguments in edit.tries(fault, op):
                changes = {name: new for name, new in arguments.items() if op.argument(name) != new}
                if changes:
                    yield Repair(_with(op, changes), edit.cause, _advice(op, changes, edit.remark))


def _with(op: Op, arguments: Arguments) -> Edits:
    return {op: {op.key(name): value for name, value in arguments.items()}}


def _advice(op: Op, changes: Arguments, remark: str) -> str:
    """As "pad (port.py:9) has mode='reflect', and needs mode='constant'"."""
    has = _in_words({name: op.argument(name) for name in changes})
    needs = f"needs {_in_words(changes)}"
    advice = f"has {has}, and {needs}" if has else needs
    if remark:
        advice += f"; {remark}"
    return f"{op.name}{at(op)} {advice}"


def _in_words(arguments: Arguments) -> str:
    """Without those that are left out, as None is, or that are tensors."""
    written = []
    for name, value in arguments.items():
        if value is not None and is_literal(value):
            written.append(f"{name}={as_written(value)}")
    return ", ".join(written)


# The values to try.


def _one_of(name: str, *values: Any) -> Tries:
    return lambda fault, op: [{name: value} for value in values]


def _as_the_reference_states(*names: str) -> Tries:
    """All at once, since a window of another reach needs another padding too."""

    def tries(fault: Fault, op: Op) -> Iterator[Arguments]:
        settings = fault.site.ref_settings() if fault.site else {}
        stated = {_in_torch(name): value for name, value in settings.items()}
        yield {name: stated[_in_torch(name)] for name in names if _in_torch(name) in stated}

    return tries


def _in_torch(setting: str) -> str:
    from_keras = {"dilation_rate": "dilation", "strides": "stride", "pool_size": "kernel_size"}
    return from_keras.get(setting, setting)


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


def _other_margins(fault: Fault, op: Op) -> Iterator[Arguments]:
    """Each rule, on every axis that is padded."""
    now = op.argument("pad")
    for rule in _MARGINS:
        amounts: list[int] = []
        for before, after in zip(now[::2], now[1::2]):
            amounts += rule(before, after) if before or after else (0, 0)
        yield {"pad": tuple(amounts)}


def _its_size(fault: Fault, op: Op) -> Iterator[Arguments]:
    if op.argument("scale_factor") is not None:
        yield _resizing(size=shape_of(op)[2:])


def _its_size_reversed(fault: Fault, op: Op) -> Iterator[Arguments]:
    yield _resizing(size=shape_of(op)[2:][::-1])


def _fitted_factors(fault: Fault, op: Op) -> Iterator[Arguments]:
    """A factor may aim at up to one element beyond the size that it gives."""
    lengths = list(zip(shape_of(op.inputs[0])[2:], shape_of(op)[2:]))

    def beyond(margin: float) -> Arguments:
        return _resizing(factors=tuple((new + margin) / old for old, new in lengths))

    margin = fit(fault, lambda margin: _with(op, beyond(margin)), 0.05, 0.25)
    if margin is not None:
        yield beyond(margin)


def _resizing(
    size: tuple[int, ...] | None = None, factors: tuple[float, ...] | None = None
) -> Arguments:
    """A resize takes one of the two, and refuses both."""
    return {"size": size, "scale_factor": factors, "recompute_scale_factor": None}


_RESIZE_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "bicubic", "area")
_PAD_MODES = ("constant", "reflect", "replicate", "circular")
_VARIANCES = "(var|std)(_mean)?$"
_DIVISOR = "by default it divides by n - 1, and a norm by n"
_OTHER_POINTS = "a factor samples other points than the size that it gives"

EDITS = (
    ArgumentEdit("pad$", _other_margins, "shift"),
    ArgumentEdit("pad$", _one_of("mode", *_PAD_MODES), "padding"),
    ArgumentEdit("conv", _as_the_reference_states("stride", "padding", "dilation"), "shift"),
    ArgumentEdit(".*pool", _as_the_reference_states("kernel_size", "stride", "padding"), "shift"),
    ArgumentEdit("avg_pool", _one_of("count_include_pad", True, False), "padding"),
    ArgumentEdit("group_norm", _one_of("num_groups", 32, 16, 8, 4, 2, 1), "layout"),
    ArgumentEdit(_VARIANCES, _one_of("correction", 0, 1), "scale", _DIVISOR),
    ArgumentEdit(_VARIANCES, _one_of("unbiased", False, True), "scale", _DIVISOR),
    ArgumentEdit("interpolate|grid_sample", _one_of("align_corners", True, False), "shift"),
    ArgumentEdit("interpolate", _one_of("mode", *_RESIZE_MODES), "shift"),
    ArgumentEdit("interpolate", _one_of("antialias", True, False), "shift"),
    ArgumentEdit("interpolate", _its_size, "shift", _OTHER_POINTS),
    ArgumentEdit("interpolate", _its_size_reversed, "shift"),
    ArgumentEdit("interpolate", _fitted_factors, "shift", _OTHER_POINTS),
    # Keras's layers, whose padding is no number.
    ArgumentEdit(".*Conv", _as_the_reference_states("strides", "dilation_rate"), "shift"),
    ArgumentEdit(".*Pool", _as_the_reference_states("pool_size", "strides"), "shift"),
    ArgumentEdit("UpSampling|Resizing", _one_of("interpolation", *_RESIZE_MODES), "shift"),
)
