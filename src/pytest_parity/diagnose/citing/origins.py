"""Traces a value back through the source: up the stack, or through the constructors of a layer."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ...backends.programs import SourceLine, Stack
from ...backends.recording import is_stock
from ...core.modules import Inventory, Layer, ancestors
from . import arguments, statements, variables

MAX_ORIGINS = 200


class Origin(NamedTuple):
    """An expression that the value may have come from."""

    line: SourceLine
    expression: ast.expr
    is_argument: bool  # or else it is assigned


class _Reading(NamedTuple):
    """A variable as the first of these frames reads it."""

    name: str
    stack: Stack


def up_the_stack(
    stack: Stack, names: Iterable[str], names_in: Callable[[ast.expr], Iterable[str]]
) -> Iterator[Origin]:
    """Of the variables that the first frame reads, the nearest first.

    `names_in` says which variables of an origin are followed in their turn.
    """
    stack = arguments.without_wrappers(stack)
    waiting = deque(_Reading(name, stack) for name in names if stack)
    seen: set[_Reading] = set()
    while waiting and len(seen) < MAX_ORIGINS:
        reading = waiting.popleft()
        if reading in seen:
            continue
        seen.add(reading)
        for origin, callers in _nearest(reading):
            yield origin
            further = (origin.line, *callers)
            waiting += [_Reading(name, further) for name in names_in(origin.expression)]


def _nearest(reading: _Reading) -> Iterator[tuple[Origin, Stack]]:
    """Each with the frames that called its function."""
    here, callers = reading.stack[0], reading.stack[1:]
    setters, may_be_passed = variables.reaching(here.file, here.number, reading.name)
    for setter in setters:
        if setter.value:
            yield Origin(SourceLine(here.file, setter.lineno), setter.value, False), callers
    call = arguments.call_between(callers[0], here) if may_be_passed and callers else None
    if call and reading.name in call.passed:
        yield Origin(call.line_of(reading.name), call.passed[reading.name], True), callers[1:]


def plain_parts(node: ast.AST) -> Iterator[ast.AST]:
    """What an expression may hand on as it is or by arithmetic: not what it gives to a call."""
    yield node
    if isinstance(node, ast.IfExp):
        yield from plain_parts(node.body)
        yield from plain_parts(node.orelse)
    elif isinstance(node, ast.BinOp | ast.UnaryOp):
        for operand in ast.iter_child_nodes(node):
            yield from plain_parts(operand)


def plain_names(expression: ast.expr) -> list[str]:
    return [part.id for part in plain_parts(expression) if isinstance(part, ast.Name)]


def main_operands(expression: ast.expr) -> list[str]:
    """The variables whose axes a result keeps: the `x` of `x.view(size)`, or of `self.layer(x)`."""
    if isinstance(expression, ast.Name):
        return [] if expression.id == "self" else [expression.id]
    if isinstance(expression, ast.IfExp):
        return [*main_operands(expression.body), *main_operands(expression.orelse)]
    if isinstance(expression, ast.Attribute):
        return main_operands(expression.value)
    if isinstance(expression, ast.Call):
        of_a_method = main_operands(expression.func)
        return of_a_method or [
            name for first in expression.args[:1] for name in main_operands(first)
        ]
    return []


def own_source(layer: Layer | None) -> SourceLine | None:
    """Where a layer's code begins, unless that is a framework's."""
    file, _, number = (layer.source or "" if layer else "").rpartition(":")
    if not number.isdigit() or is_stock(file):
        return None
    return SourceLine(file, int(number))


def setters(model: Inventory, path: str, name: str) -> list[SourceLine]:
    """The lines of a layer's class that set this attribute, the last first."""
    source = own_source(model.by_path.get(path))
    if source is None:
        return []
    numbers = statements.setters(source.file, source.number, name)
    return [SourceLine(source.file, number) for number in reversed(numbers)]


def fillers(model: Inventory, path: str, name: str) -> list[SourceLine]:
    """The lines of a layer's file that write to a buffer in place, as an initialiser does."""
    source = own_source(model.by_path.get(path))
    if source is None:
        return []
    return [SourceLine(source.file, number) for number in statements.fillers(source.file, name)]


def builders(model: Inventory, path: str) -> tuple[str, list[SourceLine]]:
    """The layer that builds this one, and its lines that do."""
    for holder in ancestors(path):
        parent, _, name = holder.rpartition(".")
        if name.isidentifier():  # an item of a list is built where the list is
            return parent, setters(model, parent, name)
    return "", []


def choosers(model: Inventory, path: str, name: str) -> list[SourceLine]:
    """The lines that chose the value of a layer's attribute, in its class or in its builders'."""
    lines = []
    for setter in setters(model, path, name):
        value = _set_in_constructor(setter)
        earlier = list(_chosen_at(model, path, setter, value)) if value else []
        # One that only hands a variable on, as `self.rate = rate` does, is the least likely.
        lines += [*earlier, setter] if isinstance(value, ast.Name) else [setter, *earlier]
    return list(dict.fromkeys(lines))


def _set_in_constructor(line: SourceLine) -> ast.expr | None:
    function = statements.function_at(line.file, line.number)
    statement = statements.statement_at(line.file, line.number)
    return statement.value if statement and function and function.name == "__init__" else None


def _chosen_at(
    model: Inventory, path: str, line: SourceLine, value: ast.expr
) -> Iterator[SourceLine]:
    for name in plain_names(value):
        assignments, may_be_passed = variables.reaching(line.file, line.number, name)
        if may_be_passed:
            yield from _passed_by_builder(model, path, line, name)
        yield from (SourceLine(line.file, assignment.lineno) for assignment in assignments)


def _passed_by_builder(
    model: Inventory, path: str, inside: SourceLine, parameter: str
) -> Iterator[SourceLine]:
    parent, lines = builders(model, path)
    for line in lines:
        call = arguments.call_between(line, inside)
        if call is None:
            continue
        argument = call.passed.get(parameter)
        if argument:
            yield from _chosen_at(model, parent, line, argument)
        if not isinstance(argument, ast.Name):
            yield call.line_of(parameter)
