"""A search of small edits to the operations at which the two sides part.

An edit is made to every call of one line, as the user's own would be. To add a kind of edit, write
a generator of `Edit`s for one call, and list it in `_KINDS`.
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
from .calls import MOVES, ArgumentKey
from .diff import Diff, PairedSteps
from .fault import Fault, FieldFactor, FieldHolding, Idea, Repair, Wanted
from .fitting import SAME, fit, rounded, same
from .operations import extra_call
from .scale import inner_factor
from .words import as_written, at

WRONG: Cause = "wrong-op"
MAX_LINES = 10
MAX_MOVES = 4  # of the weak suspects, the last
MAX_FITS = 4
MAX_PASSED = 4  # the calls that one which comes too late is moved past
MAX_ALIKE = 4  # of the reference's calls with the same name, whose arguments are tried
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
# The cause of a wrong argument goes by its name, or else by that of its operation.
_NAMES_BY_CAUSE: dict[Cause, str] = {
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
    name: cause for cause, names in _NAMES_BY_CAUSE.items() for name in names.split()
}


class Edit(NamedTuple):
    change: Callable[[Op], Edits]  # of one call of the line
    cause: Cause
    message: str
    wants: Wanted | None = None


class SuspectLine(NamedTuple):
    """The calls of one name that one place in the source makes, as in a loop or for Q and K."""

    calls: list[Op]
    program: Program
    diff: Diff

    @property
    def op(self) -> Op:
        """The call for which edits are thought up."""
        return self.calls[0]


def on_operations(fault: Fault) -> Iterator[Idea]:
    """Tries again, on a framework's own operations, the hypotheses that need not know its calls."""
    if fault.operations is None or fault.operations is fault.program:
        return
    in_operations = replace(fault, program=fault.operations)
    for hypothesis in (other_activation, extra_call, inner_factor):
        yield from hypothesis(in_operations)


def small_edit(fault: Fault) -> Iterator[Idea]:
    diff, program = fault.diff, fault.operations
    if diff is None or program is None:
        return
    lines = _suspect_lines(diff, program)
    for kind, line in itertools.product(_KINDS, lines):
        for edit in kind(line):
            yield _tried(fault, line, edit)
    yield from _fitted_numbers(fault, lines)


def _suspect_lines(diff: Diff, program: Program) -> list[SuspectLine]:
    """The likeliest first."""
    cand = diff.cand
    places: dict[object, None] = {}
    for step in cand.at([*cand.first, *cand.weak[::-1][:MAX_MOVES], *cand.suspects]):
        # A part of a fused call, like an item of a result, is changed through the call.
        op = None if step.op is None else program.ops[step.op]
        if op and op.function:
            places[_place_of(op.inputs[0] if op.name == "item" else op)] = None
    lines = []
    for place in list(places)[:MAX_LINES]:
        calls = [op for op in program.ops if _place_of(op) == place]
        lines.append(SuspectLine(calls, program, diff))
    return lines


def _place_of(op: Op) -> object:
    return op.name, op.stack[:1]


def _tried(fault: Fault, line: SuspectLine, edit: Edit) -> Repair:
    try:
        edits = _on_every_call(line, edit.change)
    except Exception:  # another call of the line has other arguments, or they do not fit
        edits = {}
    if _makes_a_mask(line):
        cause: Cause = "mask"
    elif line.op.dtype.startswith("int"):  # an index
        cause = "shift"
    else:
        cause = edit.cause
    trial = fault.rerun(edits) if edits else None
    return Repair(trial, cause, edit.message, ops=tuple(line.calls), wants=edit.wants, edits=edits)


def _on_every_call(line: SuspectLine, change: Callable[[Op], Edits]) -> Edits:
    edits: Edits = {}
    for op in line.calls:
        edits.update(change(op))
    return edits


def _makes_a_mask(line: SuspectLine) -> bool:
    """Whether it reaches the result only through a mask."""
    cand, number = line.diff.cand, line.program.ops.index(line.op)
    reached: set[int] = set()
    for index, step in enumerate(cand.steps):
        depends_on_it = step.op == number or not reached.isdisjoint(step.inputs)
        if depends_on_it and index not in cand.masks:
            reached.add(index)
    return len(cand.steps) - 1 not in reached


# Another argument.


def _other_argument(line: SuspectLine) -> Iterator[Edit]:
    """What the reference's like calls have, or a neighbour of what this one has."""
    literals = _literals(line)
    values = list(_arguments_of_the_reference(line.op, literals, line.diff.ref))
    for key, now in literals.items():
        values += [(key, value) for value in _neighbours(now)]
    # By their text, since a list has no hash and 1 is not to stand for True.
    distinct = {(key, repr(value)): (key, value) for key, value in values}
    for key, value in distinct.values():
        # In place, a call would write to its input, which may be a weight of the candidate.
        if key != "inplace" and value != literals.get(key):
            yield _argument(line.op, key, literals.get(key), value)


def _arguments_of_the_reference(
    op: Op, literals: dict[ArgumentKey, Any], ref: PairedSteps
) -> Iterator[tuple[ArgumentKey, Any]]:
    """Those that this call has a literal for, or leaves at their default."""
    suspects = ref.at([*ref.first, *ref.weak, *ref.suspects])
    for step in [step for step in suspects if step.name == op.name][:MAX_ALIKE]:
        for name, value in step.literals.items():
            key = op.key(name) if isinstance(name, str) else name
            can_be_added = isinstance(key, str) and key not in op.arguments and value is not None
            if key in literals or can_be_added:
                yield key, value


def _neighbours(value: Any) -> list[Any]:
    """What a slip could have turned into this value."""
    if type(value) is bool:
        return [not value]
    if type(value) is int:
        if abs(value) == 1:  # a sign, or the first axis for the last
            return [value + 1, value - 1, -value]
        return [value + 1, value - 1]
    if isinstance(value, (tuple, list)) and 1 < len(value) <= 4:  # a shape, or an order of axes
        return [type(value)(items) for items in _neighbouring_lists(list(value))]
    return []


def _neighbouring_lists(items: list[Any]) -> Iterator[list[Any]]:
    for index, (first, second) in enumerate(itertools.pairwise(items)):
        yield [*items[:index], second, first, *items[index + 2 :]]
    for index, item in enumerate(items):
        for neighbour in _neighbours(item):
            yield [*items[:index], neighbour, *items[index + 1 :]]


def _fitted_numbers(fault: Fault, lines: list[SuspectLine]) -> Iterator[Idea]:
    """A float has no neighbours, so it is fitted. That takes several reruns, and so comes last."""
    floats: list[tuple[SuspectLine, ArgumentKey, float]] = []
    for line in lines:
        floats += [(line, key, now) for key, now in _literals(line).items() if type(now) is float]
    for line, key, now in floats[:MAX_FITS]:
        second_guess = now * 1.1 if now else 0.1
        fitted = fit(fault, partial(_line_with, line, key), now, second_guess)
        if not fitted:
            continue
        # A term that should not be added fits a number that is only nearly zero.
        plain = 0.0 if abs(fitted) < SAME * abs(now) else rounded(fitted, 4)
        for value in (plain, fitted):
            if not same(value, now):
                yield _tried(fault, line, _argument(line.op, key, now, value))


def _literals(line: SuspectLine) -> dict[ArgumentKey, Any]:
    literals = {}
    for key, value in line.op.arguments.items():
        # Some frameworks have made a tensor of a number by the time that they show it.
        if isinstance(value, Op) and value.shape == () and not (value.function or value.weight):
            value = line.program.value(value)[()]
        if isinstance(value, np.generic):
            value = value.item()
        if value is not None and is_literal(value):
            literals[key] = value
    return literals


def _argument(op: Op, key: ArgumentKey, now: Any, value: Any) -> Edit:
    """`now` is None for an argument that the call does not give."""
    name = _name_of(op, key)
    if now is None:
        has = f"no {name}="
    elif isinstance(name, str):
        has = f"{name}={as_written(now)}"
    else:
        has = as_written(now)
    message = f"{op.name}{at(op)} has {has}, and needs {as_written(value)}"
    cause = _CAUSE_OF.get(str(name)) or _CAUSE_OF.get(op.name, WRONG)
    # A float in the code is often worked out from the config's, so only the factor carries over.
    is_factor = type(now) is float and type(value) is float and now != 0
    wants = FieldFactor(value / now) if is_factor else FieldHolding(now, value)
    return Edit(partial(_call_with, key, value), cause, message, wants)


def _name_of(op: Op, key: ArgumentKey) -> ArgumentKey:
    """Its position, if its name is not known."""
    if isinstance(key, int) and key < len(op.signature) and op.signature[key] != "_":
        return op.signature[key]
    return key


def _call_with(key: ArgumentKey, value: Any, op: Op) -> Edits:
    now = op.arguments.get(key)
    return {now: np.array(value)} if isinstance(now, Op) else {op: {key: value}}


def _line_with(line: SuspectLine, key: ArgumentKey, value: Any) -> Edits:
    return _on_every_call(line, partial(_call_with, key, value))


# Another operator, other operands, or another order.


def _other_operator(line: SuspectLine) -> Iterator[Edit]:
    op = line.op
    for name, computed in _operators_like(op, line.diff.ref).items():
        if name != op.name:
            cause = "activation" if "tanh" in (name, op.name) else WRONG
            yield Edit(partial(_replaced, computed), cause, f"{op.name}{at(op)} must be {name}")


def _operators_like(op: Op, ref: PairedSteps) -> dict[str, Computed]:
    for table in (_BINARY, _COMPARISONS):
        if op.name in table and 1 in op.arguments:
            return {name: Computed(function, 2) for name, function in table.items()}
    if op.name in _UNARY and 0 in op.arguments:
        # These are many, so only those that the reference calls are tried, if that is known.
        called = {step.name for step in ref.at(ref.suspects)} or set(_UNARY)
        return {name: Computed(function, 1) for name, function in _UNARY.items() if name in called}
    return {}


def _replaced(computed: Computed, op: Op) -> Edits:
    return {op: computed}


def _other_operand(line: SuspectLine) -> Iterator[Edit]:
    op = line.op
    if op.name in ("add", "mul"):  # whose order does not matter
        return
    keys: list[ArgumentKey]
    if op.name in ("sub", "div", "pow") and 1 in op.arguments:  # one may be a number
        keys = [0, 1]
    else:
        keys = [key for key, value in op.arguments.items() if isinstance(value, Op)][:3]
    for a, b in itertools.combinations(keys, 2):
        arguments = f"the arguments {_name_of(op, a)} and {_name_of(op, b)}"
        message = f"{arguments} of {op.name}{at(op)} are exchanged"
        yield Edit(partial(_exchanged, a, b), WRONG, message)


def _exchanged(a: ArgumentKey, b: ArgumentKey, op: Op) -> Edits:
    return {op: {a: op.arguments[b], b: op.arguments[a]}}


def _out_of_turn(line: SuspectLine) -> Iterator[Edit]:
    """It belongs before the call whose result it reads, on one of that call's operands."""
    outer = line.op
    for key, inner in outer.arguments.items():
        if not isinstance(inner, Op):
            continue
        operands = _operands_to_turn(outer, inner)
        for operand in operands:
            message = f"{outer.name}{at(outer)} must come before {inner.name}{at(inner)}"
            if len(operands) > 1:
                message += f", on its argument {_name_of(inner, operand)}"
            yield Edit(partial(_turned, line.program, key, operand), "op-order", message)


def _much_too_late(line: SuspectLine) -> Iterator[Edit]:
    """Arithmetic with a number belongs before a whole run of calls, as a temperature does."""
    outer = line.op
    if outer.name not in _BINARY or len(outer.inputs) != 1 or len(line.calls) > 1:
        return
    inner = outer.inputs[0]
    for _ in range(MAX_PASSED):
        if not inner.inputs or _key_of_first_input(inner) is None:
            return
        if inner.name not in MOVES:
            message = f"{outer.name}{at(outer)} must come before {inner.name}{at(inner)}"
            yield Edit(partial(_put_before, line.program, inner), "op-order", message)
        inner = inner.inputs[0]


def _put_before(program: Program, inner: Op, outer: Op) -> Edits:
    earlier_input = program.value(inner.inputs[0])
    early = program.run({outer: {_key_of_first_input(outer): earlier_input}}, outer)
    return {inner: {_key_of_first_input(inner): early}, outer: outer.inputs[0]}


def _operands_to_turn(outer: Op, inner: Op) -> list[ArgumentKey]:
    """Those of `inner` that `outer` could take, as either term of `relu(x + y)`."""
    if outer.shape != inner.shape or not MOVES.isdisjoint((outer.name, inner.name)):
        return []
    tensors = {key: value for key, value in inner.arguments.items() if isinstance(value, Op)}
    return [key for key, tensor in tensors.items() if tensor.shape == inner.shape]


def _turned(program: Program, key: ArgumentKey, operand: ArgumentKey, outer: Op) -> Edits:
    """`outer(inner(x))` becomes `inner(outer(x))`."""
    inner = outer.arguments[key]
    outer_alone = program.run({inner: inner.arguments[operand]}, outer)
    return {outer: program.run({inner: {operand: outer_alone}}, inner)}


def _key_of_first_input(op: Op) -> ArgumentKey | None:
    """None if that tensor is an item of a list."""
    return next((key for key, value in op.arguments.items() if value is op.inputs[0]), None)


_KINDS = (_other_argument, _other_operator, _other_operand, _out_of_turn, _much_too_late)
