"""A search of small edits to the operations at which the two sides part.

An edit is made to every call of one line, as the user's own would be.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..backends.programs import Computed, Edits, Op, Program, is_literal
from ..verdict.causes import Cause
from .activation import other_activation
from .diff import MOVES, Diff
from .epsilon import other_epsilon
from .fault import FACTOR_WANTED, Fault, Idea, Repair, Wanted
from .fitting import at, fit, same
from .operations import extra_call
from .scale import inner_factor

WRONG: Cause = "wrong-op"
MAX_CALLS = 10
MAX_FITS = 4
_BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power}
_COMPARISONS = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal, "and": np.logical_and, "or": np.logical_or,
}  # fmt: skip
_UNARY: dict[str, Callable[..., Any]] = {
    "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "exp": np.exp, "expm1": np.expm1, "log": np.log,
    "log1p": np.log1p, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5, "abs": np.abs,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "square": np.square, "neg": np.negative,
}  # fmt: skip
# By the name of an argument, and then by that of the operation whose number it is.
_CAUSES: dict[Cause, str] = {
    "norm-epsilon": "eps epsilon",
    "layout": "dim axis dims axes transpose permute view reshape flatten unflatten unsqueeze cat "
    "stack chunk split num_groups num_heads permutation dimension",
    "scale": "scale alpha beta mul div correction unbiased",
    "offset": "add sub rsub",
    "shift": "getitem slice roll arange stride dilation align_corners antialias interpolate",
    "padding": "pad padding count_include_pad",
    "mask": "is_causal diagonal tril triu masked_fill",
}
_CAUSE_OF: dict[str, Cause] = {
    name: cause for cause, names in _CAUSES.items() for name in names.split()
}


class Edit(NamedTuple):
    change: Callable[[Op], Edits]
    cause: Cause
    message: str
    wants: Wanted | None = None


def on_operations(fault: Fault) -> Iterator[Idea]:
    """These go by what is computed, so they need not know a framework's calls."""
    if fault.operations not in (None, fault.program):
        fine = replace(fault, program=fault.operations)
        for hypothesis in (other_epsilon, other_activation, extra_call, inner_factor):
            yield from hypothesis(fine)


def small_edit(fault: Fault) -> Iterator[Idea]:
    diff, program = fault.diff, fault.operations
    if diff is None or program is None:
        return
    calls = _suspect_calls(diff, program)
    for kind in (_other_argument, _other_operator, _other_operand, _out_of_turn):
        for ops in calls:
            yield from (_tried(fault, ops, edit) for edit in kind(ops[0], diff, program))
    numbers = ((ops, *each) for ops in calls for each in _literals(ops[0], program))
    for ops, key, now in [each for each in numbers if type(each[2]) is float][:MAX_FITS]:
        if found := fit(fault, partial(_all_with, ops, key), now, now * 1.1 or 0.1):
            for value in (each for each in (float(f"{found:.4g}"), found) if not same(each, now)):
                yield _tried(fault, ops, _argument(ops[0], key, now, value))


def _suspect_calls(diff: Diff, program: Program) -> list[list[Op]]:
    """The operations of each place in the source, the likeliest place first."""
    cand = diff.cand
    steps = (cand.steps[i] for i in (*cand.first, *cand.weak[::-1][:4], *cand.suspects))
    # A part of a fused call, like an item of a result, is changed through the call.
    ops = (program.ops[step.op] for step in steps if step.op is not None)
    ops = (op.inputs[0] if op.name == "item" else op for op in ops if op.function)
    places = [*dict.fromkeys((op.name, op.stack[:1]) for op in ops)][:MAX_CALLS]
    return [[op for op in program.ops if (op.name, op.stack[:1]) == each] for each in places]


def _tried(fault: Fault, ops: list[Op], edit: Edit) -> Repair:
    change, cause, message, wants = edit
    try:
        edits = {key: each for op in ops for key, each in change(op).items()}
    except Exception:  # another call of the line has other arguments, or they do not fit
        edits = {}
    cause = "shift" if ops[0].dtype.startswith("int") else cause  # of an index
    cause = "mask" if _makes_a_mask(fault, ops[0]) else cause
    return Repair(fault.rerun(edits) if edits else None, cause, message, ops=(*ops,), wants=wants)


def _makes_a_mask(fault: Fault, op: Op) -> bool:
    """Whether it reaches the result only through a mask."""
    assert fault.diff and fault.operations
    side, number = fault.diff.cand, fault.operations.ops.index(op)
    reached = set[int]()
    for index, step in enumerate(side.steps):
        if index not in side.masks and (step.op == number or not reached.isdisjoint(step.inputs)):
            reached.add(index)
    return len(side.steps) - 1 not in reached


def _literals(op: Op, program: Program) -> Iterator[tuple[int | str, Any]]:
    """Some frameworks have made a tensor of a number by the time that they show it."""
    for key, value in op.arguments.items():
        if isinstance(value, Op) and value.shape == () and not (value.function or value.weight):
            value = program.value(value)[()]
        value = value.item() if isinstance(value, np.generic) else value
        if value is not None and is_literal(value):
            yield key, value


def _with(key: int | str, value: Any, op: Op) -> Edits:
    now = op.arguments.get(key)
    return {now: np.array(value)} if isinstance(now, Op) else {op: {key: value}}


def _all_with(ops: list[Op], key: int | str, value: Any) -> Edits:
    return {changed: edit for op in ops for changed, edit in _with(key, value, op).items()}


def _name(op: Op, key: int | str) -> int | str:
    named = isinstance(key, int) and key < len(op.signature) and op.signature[key] != "_"
    return op.signature[int(key)] if named else key


def _argument(op: Op, key: int | str, now: Any, value: Any) -> Edit:
    name = _name(op, key)
    old, new = (f"{v:.6g}" if type(v) is float else repr(v) for v in (now, value))
    has = f"{name}={old}" if isinstance(name, str) else old
    has = f"no {name}=" if now is None else has
    wants = (
        (FACTOR_WANTED, value / now)
        if type(now) is type(value) is float and now
        else (f"={now!r}", value)
    )
    cause = _CAUSE_OF.get(str(name)) or _CAUSE_OF.get(op.name, WRONG)
    return Edit(
        partial(_with, key, value), cause, f"{op.name}{at(op)} has {has}, and needs {new}", wants
    )


def _other_argument(op: Op, diff: Diff, program: Program) -> Iterator[Edit]:
    """What the reference's like calls have, or a neighbour of what this one has."""
    ref, own = diff.ref, dict(_literals(op, program))
    alike = [ref.steps[i] for i in (*ref.first, *ref.weak, *ref.suspects)]
    alike = [step for step in alike if step.name == op.name][:MAX_FITS]
    options: dict[tuple[int | str, str], Any] = {}
    for name, value in (item for step in alike for item in step.literals.items()):
        key = op.key(name) if isinstance(name, str) else name
        if key in own or (isinstance(key, str) and key not in op.arguments and value is not None):
            options[key, repr(value)] = value
    for key, now in own.items():
        for value in _neighbours(now):
            options[key, repr(value)] = value
    for (key, _), value in options.items():
        if value != own.get(key):
            yield _argument(op, key, own.get(key), value)


def _neighbours(value: Any) -> list[Any]:
    if type(value) is bool:
        return [not value]
    if type(value) is int:
        return [value + 1, value - 1, *[-value] * (abs(value) == 1)]
    if isinstance(value, (tuple, list)) and 1 < len(value) <= 4:
        moved = (
            [*value[:i], new, *value[i + 1 :]]
            for i, v in enumerate(value)
            for new in _neighbours(v)
        )
        swapped = (
            [*value[:i], b, a, *value[i + 2 :]]
            for i, (a, b) in enumerate(itertools.pairwise(value))
        )
        return [type(value)(each) for each in (*swapped, *moved)]
    return []


def _other_operator(op: Op, diff: Diff, program: Program) -> Iterator[Edit]:
    ref = {diff.ref.steps[index].name for index in diff.ref.suspects}
    for table, arity in ((_BINARY, 2), (_COMPARISONS, 2), (_UNARY, 1)):
        others = table if op.name in table and arity - 1 in op.arguments else {}
        for name in (each for each in others if each != op.name):
            if arity == 2 or name in ref or not ref:
                change = partial(_replaced, Computed(others[name], arity))
                cause = "activation" if "tanh" in (name, op.name) else WRONG
                yield Edit(change, cause, f"{op.name}{at(op)} must be {name}")


def _replaced(edit: Any, op: Op) -> Edits:
    return {op: edit}


def _other_operand(op: Op, diff: Diff, program: Program) -> Iterator[Edit]:
    def exchanged(a: int | str, b: int | str, each: Op) -> Edits:
        return {each: {a: each.arguments[b], b: each.arguments[a]}}

    keys = [key for key, value in op.arguments.items() if isinstance(value, Op)]
    keys = [0, 1] if op.name in ("sub", "div", "pow") and 1 in op.arguments else keys
    for a, b in itertools.combinations(keys[:3] if op.name not in ("add", "mul") else (), 2):
        message = (
            f"the arguments {_name(op, a)} and {_name(op, b)} of {op.name}{at(op)} are exchanged"
        )
        yield Edit(partial(exchanged, a, b), WRONG, message)


def _out_of_turn(op: Op, diff: Diff, program: Program) -> Iterator[Edit]:
    """It belongs before the call whose result it reads."""

    def turned(key: int | str, outer: Op) -> Edits:
        inner = outer.arguments[key]
        first = program.run({inner: inner.inputs[0]}, outer)
        return {outer: program.run({inner: {_key_of(inner): first}}, inner)}

    for key, inner in op.arguments.items():
        chained = isinstance(inner, Op) and inner.inputs and _key_of(inner) is not None
        if (
            chained
            and inner.shape == op.shape == inner.inputs[0].shape
            and MOVES.isdisjoint((op.name, inner.name))
        ):
            message = f"{op.name}{at(op)} must come before {inner.name}{at(inner)}"
            yield Edit(partial(turned, key), "op-order", message)


def _key_of(op: Op) -> Any:
    return next((key for key, value in op.arguments.items() if value is op.inputs[0]), None)
