"""`activation`: another function of each element, however it is written."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from ..backends.programs import Op, Program
from ..core.tensors import Array
from ..verdict.causes import Cause
from .fault import Fault, Idea, Repair, Wanted
from .fitting import at

CAUSE: Cause = "activation"
# Beyond this, the normal distribution's tail is under float32's rounding.
_TAIL = 8.0
_KNOTS = 1 << 16
_ARITHMETIC = frozenset("add sub rsub mul div rdiv neg to float double type type_as clone".split())  # noqa: SIM905
_CURVES = frozenset(
    "relu relu6 leaky_relu gelu silu mish elu selu celu softplus sigmoid tanh hardsigmoid "  # noqa: SIM905
    "hardswish hardtanh erf exp log log1p clamp clamp_min where gt lt ge le maximum pow "
    "square".split()
)
# The names under which Keras layers take one as a setting.
BY_SETTING = {
    "sigmoid": "sigmoid",
    "tanh": "tanh",
    "relu": "ReLU",
    "gelu": "exact GELU",
    "silu": "SiLU",
    "hard_sigmoid": "hard sigmoid",
    "elu": "ELU",
    "relu6": "ReLU6",
}

_IN_CONFIGS = {name: setting for setting, name in BY_SETTING.items()} | {
    "GELU's tanh form": "gelu_new",
    "quick GELU": "quick_gelu",
    "squared ReLU": "relu2",
    "Mish": "mish",
}


@cache
def _normal_table() -> tuple[Array, Array]:
    knots = np.linspace(-_TAIL, _TAIL, _KNOTS + 1)
    return knots, np.array([math.erfc(-x / math.sqrt(2)) / 2 for x in knots.tolist()])


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _leaky(slope: float) -> Callable[[Array], Array]:
    return lambda x: np.where(x > 0, x, slope * x)


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "exact GELU": lambda x: x * np.interp(x, *_normal_table()),
    "GELU's tanh form": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "quick GELU": lambda x: x * _sigmoid(1.702 * x),
    "ReLU": lambda x: np.maximum(x, 0),
    "SiLU": lambda x: x * _sigmoid(x),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "squared ReLU": lambda x: np.maximum(x, 0) ** 2,
    "hard sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard sigmoid of slope 0.2": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "hard swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "hard tanh": lambda x: np.clip(x, -1, 1),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "SELU": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    **{f"leaky ReLU of slope {slope}": _leaky(slope) for slope in (0.01, 0.1, 0.2, 0.3)},
}


def which(x: Array, y: Array, sample: Array | None = None) -> str | None:
    """The function that takes `x` to `y`."""
    if sample is None:
        sample = np.append(np.arange(0, x.size, max(1, x.size // 1021)), [x.argmin(), x.argmax()])
    x, y = (each.flat[sample].astype(np.float64) for each in (x, y))
    misses = {name: np.abs(f(x) - y).max() for name, f in FUNCTIONS.items()}
    best = min(misses, key=lambda name: np.nan_to_num(misses[name], nan=np.inf))
    if misses[best] <= 1e-5 * np.abs(y).max() < np.abs(x - y).max():
        return best
    slope = float(y[x.argmin()] / x.min())
    if 0 < slope < 1 and np.allclose(_leaky(slope)(x), y, rtol=1e-5):
        return f"leaky ReLU of slope {slope:.4g}"
    return None


def apply(name: str, x: Array) -> Array:
    function = FUNCTIONS.get(name) or _leaky(float(name.rpartition(" ")[2]))
    return function(x.astype(np.float64))


def _words(ref: str, cand: str | None, where: str = "") -> str:
    return f"the reference computes {ref}, the candidate {cand or 'another function'}{where}"


def _wanted(name: str) -> Wanted | None:
    return ("act", _IN_CONFIGS[name]) if name in _IN_CONFIGS else None


def other_activation(fault: Fault) -> Iterator[Idea]:
    program = fault.program
    yield from _of_the_layer(fault)
    for source, op in _pointwise(program) if program else ():
        assert program is not None
        x, y = program.value(source), program.value(op)
        cand = which(x, y)
        if cand is None and op.name in ("pow", "square", "exp", "log"):
            continue  # a part of a norm or a softmax
        if op.shape == fault.actual.shape and op is program.result:
            names = [which(x, fault.expected, fault.sample)]
        else:
            names = [*_likeliest(fault, x, y)]
        for ref in names:
            if ref and ref != cand:
                edits = {op: apply(ref, x)}
                yield Repair(edits, CAUSE, _words(ref, cand, at(op)), wants=_wanted(ref))
    for op in program.ops if program else ():
        for key, cand in op.arguments.items():
            if str(key).endswith("activation") and isinstance(cand, str):
                yield from _as_a_setting(fault, op, str(key), cand)


def other_place(fault: Fault) -> Iterator[Idea]:
    """The right function, on the other side of a sum or a product."""
    program = fault.program
    for source, op in _pointwise(program) if program else ():
        assert program is not None
        joins = [each for each in (source, *program.readers(op)) if _is_join(each)]
        name = which(program.value(source), program.value(op)) if joins else None
        for join in joins if name else ():
            sides = ("after", "before") if join is source else ("before", "after")
            message = (
                f"the candidate applies {name}{at(op)} {sides[0]} its {join.name}{at(join)}, "
                f"and the reference {sides[1]} it"
            )
            for place in join.inputs if join is source else [join]:
                edits = {op: source, place: partial(apply, name or "")}
                yield Repair(edits, CAUSE, message)


def _is_join(op: Op) -> bool:
    return op.name in ("add", "mul") and [each.shape for each in op.inputs] == [op.shape] * 2


def _likeliest(fault: Fault, x: Array, y: Array) -> list[str]:
    """The table, in the order of how well each would account for the size of the error."""
    step = slice(None, None, max(1, x.size // 1021))
    x, y = x.flat[step].astype(np.float64), y.flat[step]
    wanted = fault.expected.flat[fault.sample].astype(np.float64)
    error = np.linalg.norm(fault.residual(fault.actual)) / np.linalg.norm(wanted)

    def unlikeness(name: str) -> float:
        moved = np.linalg.norm(FUNCTIONS[name](x) - y) / np.linalg.norm(y)
        return float(np.nan_to_num(abs(np.log(moved / error)), nan=np.inf))

    return sorted(FUNCTIONS, key=unlikeness)


def _of_the_layer(fault: Fault) -> Iterator[Idea]:
    """Needs no rerun: both results are functions of the input that the reference's layer got."""
    x = fault.site.entry() if fault.site else None
    if x is None:
        return
    ref, cand = (which(x, y, fault.sample) for y in (fault.expected, fault.actual))
    if ref and cand and ref != cand:
        yield Repair(apply(ref, x), CAUSE, _words(ref, cand), wants=_wanted(ref))


def _as_a_setting(fault: Fault, op: Op, key: str, cand: str) -> Iterator[Idea]:
    for ref in ("linear", *BY_SETTING):
        if ref != cand:
            cause = "extra-op" if ref == "linear" else "missing-op" if cand == "linear" else CAUSE
            message = f"the candidate has {key}={cand!r}; {ref!r} is what the reference computes"
            yield Repair({op: {key: ref}}, cause, message)


def _pointwise(program: Program) -> list[tuple[Op, Op]]:
    """The longest runs of calls that bend one tensor element by element: its start and end."""
    starts: dict[Op, Op] = {}
    bent: set[Op] = set()
    for op in program.ops:
        tensors = [each for each in op.inputs if each.shape not in ((), (1,))]
        sources = {starts.get(each, each) for each in tensors}
        if op.name not in _ARITHMETIC | _CURVES or not tensors:
            continue
        if len(sources) == 1:
            starts[op] = sources.pop()
            if op.name in _CURVES or bent.intersection(tensors):
                bent.add(op)
    runs = [(starts[op], op) for op in program.ops if op in bent and "float" in op.dtype]
    ends = {op for _, op in runs if op is program.result or not bent >= {*program.readers(op)}}
    whole = [run for run in runs if run[1] in ends]
    # A scale or a cast after the curve is no part of it, so a curve alone is tried as well.
    alone = [(op.inputs[0], op) for _, op in runs if op.name in ("gelu", "relu", "silu", "tanh")]
    return [run for run in dict.fromkeys(whole + alone) if "float" in run[0].dtype]
