"""`activation`: another function of each element, however it is written."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.tensors import Array
from ..verdict.causes import Cause
from .calls import is_float, is_one_number
from .fault import Fault, FieldNamed, Idea, Repair
from .functions import BY_SETTING, FUNCTIONS, IN_CONFIGS, apply, spread_over, which
from .words import at

CAUSE: Cause = "activation"
_ARITHMETIC = frozenset("add sub rsub mul div rdiv neg to float double type type_as clone".split())  # noqa: SIM905
_NONLINEAR = frozenset(
    "relu relu6 leaky_relu gelu silu mish elu selu celu softplus sigmoid tanh hardsigmoid "  # noqa: SIM905
    "hardswish hardtanh erf exp log log1p clamp clamp_min where gt lt ge le maximum pow "
    "square abs absolute sign sqrt clamp_max minimum max min threshold prelu rrelu softsign "
    "leakyrelu log_sigmoid hardshrink softshrink tanhshrink".split()
)


class Curve(NamedTuple):
    """Calls that together are one nonlinear function of each element of one tensor."""

    source: Op
    end: Op


def other_activation(fault: Fault) -> Iterator[Idea]:
    yield from _of_the_layer(fault)
    if fault.program is None:
        return
    for curve in _curves(fault.program):
        yield from _other_curves(fault, fault.program, curve)
    for op in fault.calls:
        yield from _other_settings(op)


def _repair(trial: Array | Edits, ref: str, cand: str | None, where: str = "") -> Repair:
    message = f"the reference computes {ref}, the candidate {cand or 'another function'}{where}"
    wants = FieldNamed("act", IN_CONFIGS[ref]) if ref in IN_CONFIGS else None
    return Repair(trial, CAUSE, message, wants=wants)


def _of_the_layer(fault: Fault) -> Iterator[Idea]:
    """Needs no rerun: both results are functions of the input that the reference's layer got."""
    x = fault.site.layer_input() if fault.site else None
    if x is None:
        return
    ref = which(x, fault.expected, fault.sample)
    cand = which(x, fault.actual, fault.sample)
    if ref and cand and ref != cand:
        yield _repair(apply(ref, x), ref, cand)


def _other_curves(fault: Fault, program: Program, curve: Curve) -> Iterator[Idea]:
    x, y = program.value(curve.source), program.value(curve.end)
    cand = which(x, y)
    if cand is None and curve.end.name in ("pow", "square", "sqrt", "exp", "log"):
        return  # a part of a norm or a softmax
    if curve.end is program.result and curve.end.shape == fault.actual.shape:
        names = [which(x, fault.expected, fault.sample)]  # the right value shows which it is
    else:
        names = [*_likeliest(fault, x, y)]
    # If the reference's function is a part of it, the mistake is the step before or after that.
    within = [] if cand else [apply(name, x) for name in _functions_within(program, curve)]
    for ref in names:
        if ref and ref != cand and not any(np.allclose(apply(ref, x), its) for its in within):
            yield _repair({curve.end: apply(ref, x)}, ref, cand, at(curve.end))


def _functions_within(program: Program, curve: Curve) -> set[str]:
    """Those with which the curve starts or ends."""
    x, y = program.value(curve.source), program.value(curve.end)
    inner = set(curve.end.ancestry()).difference(curve.source.ancestry(), [curve.end])
    on_the_way = [program.value(op) for op in inner if is_float(op) and op.shape == y.shape]
    names = {name for values in on_the_way for name in (which(x, values), which(values, y))}
    return set(filter(None, names))


def _likeliest(fault: Fault, x: Array, y: Array) -> list[str]:
    """Every function, in the order of how well each would account for the size of the error."""
    sample = spread_over(x)
    x, y = x.flat[sample].astype(np.float64), y.flat[sample]
    error = fault.error_size / np.linalg.norm(fault.expected_sample)

    def unlikeness(name: str) -> float:
        moved = np.linalg.norm(FUNCTIONS[name](x) - y) / np.linalg.norm(y)
        return float(np.nan_to_num(abs(np.log(moved / error)), nan=np.inf))

    return sorted(FUNCTIONS, key=unlikeness)


def _other_settings(op: Op) -> Iterator[Idea]:
    """A Keras layer takes its `activation` and its `recurrent_activation` by name."""
    for key, cand in op.arguments.items():
        if not (str(key).endswith("activation") and isinstance(cand, str)):
            continue
        for ref in ("linear", *BY_SETTING):
            if ref != cand:
                has = f"the candidate has {key}={cand!r}"
                message = f"{has}; {ref!r} is what the reference computes"
                yield Repair({op: {key: ref}}, _cause_of_setting(ref, cand), message)


def _cause_of_setting(ref: str, cand: str) -> Cause:
    if ref == "linear":
        return "extra-op"
    return "missing-op" if cand == "linear" else CAUSE


def _curves(program: Program) -> list[Curve]:
    """The longest ones, so that a GELU which is written out is one."""
    sources = _sources_of_nonlinear_results(program)
    longest, alone = [], []
    for op in filter(is_float, sources):
        goes_on = all(reader in sources for reader in program.readers(op))
        if op is program.result or not goes_on:
            longest.append(Curve(sources[op], op))
        # A scale or a cast after the function is no part of it, so one call is tried alone too.
        if op.name in ("gelu", "relu", "silu", "tanh"):
            alone.append(Curve(op.inputs[0], op))
    return [curve for curve in dict.fromkeys(longest + alone) if is_float(curve.source)]


def _sources_of_nonlinear_results(program: Program) -> dict[Op, Op]:
    """For each result that is a nonlinear function of one earlier tensor, that tensor."""
    elementwise: dict[Op, Op] = {}
    nonlinear: dict[Op, Op] = {}
    for op in program.ops:
        if op.name not in _ARITHMETIC and op.name not in _NONLINEAR:
            continue
        tensors = [source for source in op.inputs if not is_one_number(source)]
        sources = {elementwise.get(tensor, tensor) for tensor in tensors}
        keeps_the_shape = all(tensor.shape == op.shape for tensor in tensors)  # `max` may not
        if len(sources) != 1 or not keeps_the_shape:
            continue
        elementwise[op] = sources.pop()
        if op.name in _NONLINEAR or not nonlinear.keys().isdisjoint(tensors):
            nonlinear[op] = elementwise[op]
    return nonlinear
