"""Reads source, to find the plain Python that feeds a line: a number, a name, a setting."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

Simple = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return


def text_of(file: str, number: int) -> str:
    return linecache.getline(file, number).strip()


def span_of(file: str, number: int) -> range:
    """The lines of the statement that holds this one."""
    statement = statement_at(file, number)
    if statement is None:
        return range(number, number + 1)
    return lines_in(statement)


def arguments_below(file: str, number: int) -> list[int]:
    """The further lines of a call that begins on this one."""
    lines: set[int] = set()
    for node in _nodes_of_statement(file, number):
        if isinstance(node, ast.Call) and node.lineno == number:
            lines.update(argument.lineno for argument in node.args)
            lines.update(keyword.value.lineno for keyword in node.keywords)
    return sorted(lines - {number})


def constants_below(file: str, number: int) -> list[int]:
    """Of a statement's further lines, those on which a number or a flag is written."""
    constants = (n for n in _nodes_of_statement(file, number) if isinstance(n, ast.Constant))
    lines = {node.lineno for node in constants if isinstance(node.value, int | float)}
    return sorted(line for line in lines if line > number)


def is_alias(file: str, number: int) -> bool:
    """Whether a statement only gives a variable another name."""
    statement = statement_at(file, number)
    return isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Name)


def attributes_in(file: str, number: int) -> set[str]:
    nodes = _nodes_of_statement(file, number)
    return {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def feeders(file: str, number: int) -> Iterator[int]:
    """For each name that a statement reads, the latest line of its function that sets it."""
    earlier = statements_before(file, number)
    names_read = [name.id for name in _names_in(file, number) if isinstance(name.ctx, ast.Load)]
    for name in dict.fromkeys(names_read):
        lines = [statement.lineno for statement in earlier if name in set_by(statement)]
        if lines:
            yield max(lines)


def statements_before(file: str, number: int) -> list[Simple]:
    """Those of its function that surely ran before it. One in another branch may not have."""
    blocks = within_function(file, number)
    if not blocks:
        return []
    start = blocks[-1].lineno
    earlier = []
    for block in blocks:
        for node in ast.iter_child_nodes(block):
            if isinstance(node, Simple) and node.lineno < start:
                earlier.append(node)
    return earlier


def branches(file: str, number: int) -> Iterator[range]:
    """The lines of each earlier `if` that sets a name of this statement, the latest first."""
    blocks = within_function(file, number)
    if not blocks:
        return
    names = {name.id for name in _names_in(file, number)}
    conditions = [node for node in ast.walk(blocks[0]) if isinstance(node, ast.If)]
    for condition in sorted(conditions, key=lambda node: -node.lineno):
        lines = range(condition.lineno, lines_in(condition.body[-1]).stop)
        sets_a_name = any(names & set_by(statement) for statement in condition.body)
        if sets_a_name and lines.stop <= number:
            yield lines


def function_at(file: str, number: int) -> ast.FunctionDef | None:
    """The innermost function that holds a line."""
    blocks = within_function(file, number)
    return blocks[0] if blocks and isinstance(blocks[0], ast.FunctionDef) else None


def statement_before(file: str, number: int) -> int | None:
    """The line of the one before it in its block or, if it is the first, before that block."""
    blocks = within_function(file, number)
    for parent, statement in reversed(list(pairwise(blocks))):
        block = block_of(statement, parent)
        position = block.index(statement)
        if position:
            return block[position - 1].lineno
    return None


def block_of(statement: ast.stmt, parent: ast.stmt) -> list[ast.stmt]:
    """The statements that run in a row with this one, such as those of an `else`."""
    blocks = (getattr(parent, field, []) for field in ("body", "orelse", "finalbody"))
    return next(block for block in blocks if statement in block)


def outermost_start(file: str, number: int) -> int:
    """The first line of the class, or else of the function, that holds this one."""
    enclosing = _enclosing(file, number)
    return enclosing[0].lineno if enclosing else number


def condition_around(file: str, number: int) -> int | None:
    """The line of the innermost `if` that a line is under, within its function."""
    blocks = within_function(file, number)
    return next((node.lineno for node in reversed(blocks) if isinstance(node, ast.If)), None)


def class_text(file: str, number: int) -> str:
    """The source of the class that holds a line."""
    holder = class_at(file, number)
    if holder is None:
        return ""
    return "".join(linecache.getlines(file)[holder.lineno - 1 : holder.end_lineno])


def setters(file: str, number: int, name: str) -> list[int]:
    """In the class that holds a line, those that set an attribute or a variable of this name."""
    holder = class_at(file, number)
    if holder is None:
        return []
    simple = [node for node in ast.walk(holder) if isinstance(node, Simple) and node.value]
    return sorted(statement.lineno for statement in simple if name in set_by(statement))


def fillers(file: str, name: str) -> list[int]:
    """The lines with a call for its effect on an attribute, such as `fill(layer.NAME, values)`."""
    module = _parsed("".join(linecache.getlines(file)))
    alone = (
        (node.value for node in ast.walk(module) if isinstance(node, ast.Expr)) if module else ()
    )
    calls = (call for call in alone if isinstance(call, ast.Call) and call.args)
    return [call.lineno for call in calls if getattr(call.args[0], "attr", None) == name]


def set_by(statement: ast.AST) -> set[str]:
    """The variables and the attributes that it sets."""
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
        elif isinstance(statement, ast.Expr) and isinstance(node, ast.Call) and len(node.args) > 1:
            # A buffer is set by a call that is given its name, and then its values.
            names.add(str(getattr(node.args[0], "value", "")))
    return names


def _names_in(file: str, number: int) -> list[ast.Name]:
    return [node for node in _nodes_of_statement(file, number) if isinstance(node, ast.Name)]


def _nodes_of_statement(file: str, number: int) -> list[ast.AST]:
    statement = statement_at(file, number)
    return list(ast.walk(statement)) if statement else []


def statement_at(file: str, number: int) -> Simple | None:
    """None for a line such as the head of a loop."""
    enclosing = _enclosing(file, number)
    if enclosing and isinstance(enclosing[-1], Simple):
        return enclosing[-1]
    return None


def class_at(file: str, number: int) -> ast.ClassDef | None:
    innermost_first = reversed(_enclosing(file, number))
    return next((node for node in innermost_first if isinstance(node, ast.ClassDef)), None)


def within_function(file: str, number: int) -> list[ast.stmt]:
    """The statements that hold a line, from its innermost function inwards."""
    enclosing = _enclosing(file, number)
    for depth in reversed(range(len(enclosing))):
        if isinstance(enclosing[depth], ast.FunctionDef):
            return enclosing[depth:]
    return []


def _enclosing(file: str, number: int) -> list[ast.stmt]:
    """The statements that hold a line, the outermost first."""
    module = _parsed("".join(linecache.getlines(file)))
    enclosing = []
    statement = _child_at(module, number) if module else None
    while statement:
        enclosing.append(statement)
        statement = _child_at(statement, number)
    return enclosing


def _child_at(parent: ast.AST, number: int) -> ast.stmt | None:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt) and number in lines_in(node):
            return node
    return None


def lines_in(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or 0) + 1)


@lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # written for another Python
        return None
