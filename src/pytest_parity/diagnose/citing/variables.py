"""Follows a variable through its function: where it was set, and whether its value is ever used."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import pairwise

from . import statements

Assignment = ast.Assign | ast.AugAssign | ast.AnnAssign


def names_read(node: ast.AST) -> list[str]:
    names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
    return list(dict.fromkeys(name.id for name in names if isinstance(name.ctx, ast.Load)))


def parameters(function: ast.FunctionDef) -> list[str]:
    """Those that a call gives by name or by position, in order."""
    given = function.args
    names = [argument.arg for argument in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
    return names[1:] if names[:1] in (["self"], ["cls"]) else names


def assignments(function: ast.FunctionDef) -> list[Assignment]:
    """The latest first."""
    nodes = [node for node in ast.walk(function) if isinstance(node, Assignment) and node.value]
    return sorted(nodes, key=lambda node: -node.lineno)


def reaching(file: str, number: int, name: str) -> tuple[list[Assignment], bool]:
    """Those that may have set what a line reads, and whether it may still be the parameter."""
    function = statements.function_at(file, number)
    if function is None:
        return [], False
    start = statements.span_of(file, number).start
    surely_ran = statements.statements_before(file, number)
    setters = []
    for assignment in assignments(function):
        if assignment.lineno < start and name in _variables_set(assignment):
            setters.append(assignment)
            if assignment in surely_ran:
                return setters, False
    return setters, name in parameters(function)


def known_at(file: str, number: int) -> list[str]:
    """The parameters of a line's function, and the variables that it has set by then."""
    function = statements.function_at(file, number)
    if function is None:
        return []
    start = statements.span_of(file, number).start
    names = set(parameters(function))
    for assignment in assignments(function):
        if assignment.lineno < start:
            names |= _variables_set(assignment)
    return sorted(names)


def is_wasted(file: str, number: int, name: str) -> bool:
    """Whether nothing in the function uses the value that a variable has at this line."""
    function = statements.function_at(file, number)
    setters, _ = reaching(file, number, name)
    if setters:
        return not _is_used_later(file, setters[0], name)
    return function is not None and not _first_use_in(function.body, name)


def wasted_results(file: str, function: ast.FunctionDef) -> Iterator[int]:
    """The lines that compute a value and give it a name, for nothing."""
    for assignment in assignments(function):
        if not isinstance(assignment, ast.Assign) or not _calls_in(assignment):
            continue
        target = assignment.targets[0]
        is_meant_for_use = isinstance(target, ast.Name) and not target.id.startswith("_")
        if is_meant_for_use and not _is_used_later(file, assignment, ast.unparse(target)):
            yield assignment.lineno


def _is_used_later(file: str, assignment: Assignment, name: str) -> bool:
    blocks = statements.within_function(file, assignment.lineno)
    if assignment not in blocks:  # as in an `except`, which is not followed
        return True
    for parent, statement in reversed(list(pairwise(blocks))):
        block = statements.block_of(statement, parent)
        is_used = _first_use_in(block[block.index(statement) + 1 :], name)
        if is_used is not None:
            return is_used
        if isinstance(parent, ast.For | ast.While) and _uses(parent, name):
            return True  # by the next turn
    return False


def _first_use_in(block: list[ast.stmt], name: str) -> bool | None:
    """True if the value is used, False if it is surely replaced first, and None if neither."""
    for statement in block:
        if _uses(statement, name):
            return True
        if isinstance(statement, Assignment) and name in _variables_set(statement):
            return False
    return None


def _uses(node: ast.AST, name: str) -> bool:
    """To ask whether it is None is no use of a value."""
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.AugAssign) and name in _variables_set(node):
        return True
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
        return False
    return any(_uses(child, name) for child in ast.iter_child_nodes(node))


def _variables_set(assignment: Assignment) -> set[str]:
    names = (node for node in ast.walk(assignment) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _calls_in(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Call) for inner in ast.walk(node))
