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
    for expression in ast.walk(_head(statement)):
        for kind, node, text in _changes(expression, names):
            if node.lineno != node.end_lineno:
                continue
            old = lines[node.lineno - 1].encode()  # the offsets count bytes
            new = old[: node.col_offset].decode() + text + old[node.end_col_offset :].decode()
            line, span = frozenset([node.lineno]), _span(statement)
            yield Edit(kind, node.lineno, node.lineno, (new,), (line, line), (span, span))


def _changes(node: Any, names: list[str]) -> Iterator[tuple[str, Any, str]]:
    """The kind of edit, the node that it replaces, and the new text."""
    if isinstance(node, ast.Constant):
        for value in _other_constants(node.value):
            yield "constant", node, f"({value})"
    elif isinstance(node, ast.Call):
        for replaced, text in _other_arguments(node, names):
            yield "argument", replaced, text
    else:
        text = _with_another_operator(node)
        if text is not None:
            yield "operator", node, text


def _text_with(node: Any, **fields: Any) -> str:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return ast.unparse(changed)


def _with_another_operator(node: Any) -> str | None:
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return f"({_text_with(node, op=_OPERATORS[type(node.op)]())})"
    if isinstance(node, ast.AugAssign) and type(node.op) in _OPERATORS:
        return _text_with(node, op=_OPERATORS[type(node.op)]())
    if isinstance(node, ast.Compare) and type(node.ops[0]) in _OPERATORS:
        return _text_with(node, ops=[_OPERATORS[type(node.ops[0])](), *node.ops[1:]])
    if isinstance(node, ast.UnaryOp) and not isinstance(node.operand, ast.Constant):
        return f"({ast.unparse(node.operand)})"
    if isinstance(node, ast.Attribute) and node.attr in _FUNCTIONS:
        return _text_with(node, attr=_FUNCTIONS[node.attr])
    return None


def _other_constants(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, value - 1]
    if not isinstance(value, float):
        return []
    if value == 0:
        return [1.0]
    is_an_epsilon = 0 < value < 1e-3
    return [value * 100] if is_an_epsilon else [value * 2]


def _other_arguments(call: ast.Call, names: list[str]) -> Iterator[tuple[Any, str]]:
    """Two arguments exchanged, a keyword left out, or another variable given."""
    for at, (first, second) in enumerate(pairwise(call.args)):
        yield call, _text_with(call, args=[*call.args[:at], second, first, *call.args[at + 2 :]])
    for keyword in call.keywords:
        if keyword.arg:
            rest = [kept for kept in call.keywords if kept is not keyword]
            yield call, _text_with(call, keywords=rest)
    for given in (*call.args, *(keyword.value for keyword in call.keywords)):
        if isinstance(given, ast.Name):
            yield from ((given, name) for name in names if name != given.id)


def _of_statements(lines: list[str], block: list[Any]) -> Iterator[Edit]:
    for before, statement, after in zip([None, *block], block, [*block[1:], None]):
        if not isinstance(statement, _SIMPLE):
            continue
        yield _dropped(statement, before, after)
        yield _repeated(lines, statement)
        if isinstance(after, _SIMPLE):
            yield _exchanged(lines, statement, after)


def _dropped(statement: Any, before: Any, after: Any) -> Edit:
    span = _span(statement)
    gap: set[int] = set()
    if before is not None:
        gap |= _span(before)
    if after is not None:
        gap |= {number - len(span) for number in _span(after)}
    filler: tuple[str, ...] = ()
    if not gap:  # it was alone in its block
        filler = (" " * statement.col_offset + "pass",)
        gap = {statement.lineno - 1}
    where = span, frozenset(gap)
    return Edit("dropped", statement.lineno, statement.end_lineno, filler, where, where)


def _repeated(lines: list[str], statement: Any) -> Edit:
    start, stop, span = statement.lineno, statement.end_lineno, _span(statement)
    where = span, frozenset(range(start, stop + len(span) + 1))
    return Edit("added", start, stop, tuple(lines[start - 1 : stop]) * 2, where, where)


def _exchanged(lines: list[str], first: Any, second: Any) -> Edit:
    start, middle, stop = first.lineno, first.end_lineno, second.end_lineno
    span = frozenset(range(start, stop + 1))
    text = (*lines[middle:stop], *lines[start - 1 : middle])
    return Edit("moved", start, stop, text, (span, span), (span, span))
