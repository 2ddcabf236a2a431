"""Every small edit that can be made to the statements of a source file that run."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator, Set
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

KINDS = ("operator", "constant", "argument", "dropped", "added", "moved")
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr)
_OPERATORS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult, ast.Pow: ast.Mult,
    ast.BitAnd: ast.BitOr, ast.BitOr: ast.BitAnd, ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE,
    ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq,
}  # fmt: skip
_LOOKALIKES = (
    ("sin", "cos"), ("mean", "sum"), ("rsqrt", "sqrt"), ("sigmoid", "tanh"), ("exp", "expm1"),
    ("softmax", "log_softmax"), ("min", "max"), ("relu", "gelu"), ("silu", "mish"),
    ("tril", "triu"), ("ones_like", "zeros_like"), ("ones", "zeros"),
)  # fmt: skip
_FUNCTIONS = {a: b for pair in _LOOKALIKES for a, b in (pair, pair[::-1])}


@dataclass(frozen=True)
class Edit:
    """`text` takes the place of the lines from `start` to `stop`, which count from 1."""

    kind: str
    start: int
    stop: int
    text: tuple[str, ...]
    # Where it is, in the file before the edit and after it. A statement that was dropped has no
    # line afterwards, so there it is the statements on either side of the gap.
    lines: tuple[frozenset[int], frozenset[int]]
    statements: tuple[frozenset[int], frozenset[int]]  # the same, with their other lines

    def applied(self, source: str) -> str:
        lines = source.split("\n")
        return "\n".join([*lines[: self.start - 1], *self.text, *lines[self.stop :]])


def edits_of(source: str, ran: Set[int]) -> Iterator[Edit]:
    lines = source.split("\n")
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    for function in functions:
        names = sorted({n.id for n in ast.walk(function) if _is_assigned(n) and n.lineno in ran})
        for block in _blocks(function):
            running = [each for each in block if not ran.isdisjoint(_span(each))]
            for statement in running:
                yield from _in_expressions(lines, statement, names)
            yield from _of_statements(lines, running)


def _is_assigned(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def _blocks(node: ast.AST) -> Iterator[list[Any]]:
    for block in filter(None, (getattr(node, name, None) for name in ("body", "orelse"))):
        yield block
        for statement in block:
            if not isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
                yield from _blocks(statement)


def _head(statement: Any) -> Any:
    """Of a compound statement, the expression on its first line."""
    return getattr(statement, "test", None) or getattr(statement, "iter", statement)


def _span(statement: Any) -> frozenset[int]:
    return frozenset(range(statement.lineno, _head(statement).end_lineno + 1))


def _in_expressions(lines: list[str], statement: Any, names: list[str]) -> Iterator[Edit]:
    if not isinstance(statement, (*_SIMPLE, ast.Return, ast.If, ast.For)):
        return
    for kind, node, text in (e for n in ast.walk(_head(statement)) for e in _changes(n, names)):
        if node.lineno == node.end_lineno:
            old = lines[node.lineno - 1].encode()
            new = old[: node.col_offset].decode() + text + old[node.end_col_offset :].decode()
            own = frozenset([node.lineno])
            yield Edit(kind, node.lineno, node.lineno, (new,), (own, own), (_span(statement),) * 2)


def _changes(node: Any, names: list[str]) -> Iterator[tuple[str, Any, str]]:
    """The kind of edit, the node that it replaces, and the new text."""

    def changed(**fields: Any) -> str:
        other = copy.copy(node)
        vars(other).update(fields)
        return ast.unparse(other)

    if isinstance(node, (ast.BinOp, ast.AugAssign)) and type(node.op) in _OPERATORS:
        text = changed(op=_OPERATORS[type(node.op)]())
        yield "operator", node, f"({text})" if isinstance(node, ast.BinOp) else text
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in _OPERATORS:
        yield "operator", node, changed(ops=[_OPERATORS[type(node.ops[0])](), *node.ops[1:]])
    elif isinstance(node, ast.UnaryOp) and not isinstance(node.operand, ast.Constant):
        yield "operator", node, f"({ast.unparse(node.operand)})"
    elif isinstance(node, ast.Attribute) and node.attr in _FUNCTIONS:
        yield "operator", node, changed(attr=_FUNCTIONS[node.attr])
    elif isinstance(node, ast.Constant):
        value = node.value
        others = {bool: lambda: [not value], int: lambda: [value + 1, value - 1]}
        others[float] = lambda: [value * (100 if 0 < value < 1e-3 else 2) or 1.0]
        yield from (("constant", node, f"({new})") for new in others.get(type(value), list)())
    elif isinstance(node, ast.Call):
        for at, (a, b) in enumerate(pairwise(node.args)):
            yield "argument", node, changed(args=[*node.args[:at], b, a, *node.args[at + 2 :]])
        for keyword in (each for each in node.keywords if each.arg):
            yield "argument", node, changed(keywords=[k for k in node.keywords if k is not keyword])
        for given in (*node.args, *(each.value for each in node.keywords)):
            if isinstance(given, ast.Name):
                yield from (("argument", given, name) for name in names if name != given.id)


def _of_statements(lines: list[str], block: list[Any]) -> Iterator[Edit]:
    def text(start: int, stop: int) -> tuple[str, ...]:
        return tuple(lines[start - 1 : stop])

    for index, statement in enumerate(block):
        if not isinstance(statement, _SIMPLE):
            continue
        start, stop, own = statement.lineno, statement.end_lineno, _span(statement)
        before, after = block[max(0, index - 1) : index], block[index + 1 : index + 2]
        filler = () if before or after else (" " * statement.col_offset + "pass",)
        gap = {n for each in before for n in _span(each)}
        gap |= {n - len(own) for each in after for n in _span(each)}
        where = own, frozenset(gap or [start - 1])
        yield Edit("dropped", start, stop, filler, where, where)
        where = own, frozenset(range(start, stop + len(own) + 1))
        yield Edit("added", start, stop, text(start, stop) * 2, where, where)
        for later in (each for each in after if isinstance(each, _SIMPLE)):
            end = later.end_lineno
            both = (frozenset(range(start, end + 1)),) * 2
            moved = text(stop + 1, end) + text(start, stop)
            yield Edit("moved", start, end, moved, both, both)
