"""Reads source, to find the plain Python that feeds a line: a number, a name, a setting."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)


def text_of(file: str, number: int) -> str:
    return linecache.getline(file, number).strip()


@lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # written for another Python
        return None


def _around(file: str, number: int) -> list[Any]:
    """The statements that hold a line, the outermost first."""
    node: Any = _parsed("".join(linecache.getlines(file)))
    chain = []
    while node is not None:
        inner = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.stmt))
        node = next(
            (each for each in inner if each.lineno <= number <= (each.end_lineno or 0)), None
        )
        chain += [node] if node else []
    return chain


def span_of(file: str, number: int) -> range:
    """The lines of the statement that holds this one."""
    last = _around(file, number)[-1:]
    simple = last and isinstance(last[0], _SIMPLE)
    return range(last[0].lineno, last[0].end_lineno + 1) if simple else range(number, number + 1)


def arguments_below(file: str, number: int) -> list[int]:
    """The further lines of a call that begins on this one."""
    last = [each for each in _around(file, number)[-1:] if isinstance(each, _SIMPLE)]
    calls = (n for each in last for n in ast.walk(each) if isinstance(n, ast.Call))
    own = [call for call in calls if call.lineno == number]
    given = (each for call in own for each in (*call.args, *(k.value for k in call.keywords)))
    return sorted({each.lineno for each in given} - {number})


def feeders(file: str, number: int) -> Iterator[int]:
    """For each name in a statement, the latest line of its function that sets it."""
    chain = _around(file, number)
    functions = [each for each in chain if isinstance(each, ast.FunctionDef)]
    if not functions or not isinstance(chain[-1], _SIMPLE):
        return
    names = (n for n in ast.walk(chain[-1]) if isinstance(n, ast.Name))
    # One in another branch may not have run.
    blocks = (ast.iter_child_nodes(each) for each in chain[chain.index(functions[-1]) :])
    earlier = [s for block in blocks for s in block if isinstance(s, _SIMPLE)]
    earlier = [s for s in earlier if s.lineno < chain[-1].lineno]
    for name in dict.fromkeys(each.id for each in names if isinstance(each.ctx, ast.Load)):
        if setters := [each.lineno for each in earlier if name in _set_by(each)]:
            yield max(setters)


def branches(file: str, number: int) -> Iterator[tuple[int, range]]:
    """The earlier `if`s that set a name of a statement, the latest first, with their lines."""
    chain = _around(file, number)
    functions = [each for each in chain if isinstance(each, ast.FunctionDef)]
    if not functions or not isinstance(chain[-1], _SIMPLE):
        return
    names = {node.id for node in ast.walk(chain[-1]) if isinstance(node, ast.Name)}
    tests = (each for each in ast.walk(functions[-1]) if isinstance(each, ast.If))
    for test in sorted(tests, key=lambda each: -each.lineno):
        last = test.body[-1].end_lineno or 0
        if last < number and any(names & _set_by(statement) for statement in test.body):
            yield test.lineno, range(test.lineno, last + 1)


def attributes_in(file: str, number: int) -> set[str]:
    last = _around(file, number)[-1:]
    nodes = ast.walk(last[0]) if last and isinstance(last[0], _SIMPLE) else ()
    return {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def class_text(file: str, number: int) -> str:
    """The source of the class that holds a line."""
    classes = [each for each in _around(file, number) if isinstance(each, ast.ClassDef)]
    lines = linecache.getlines(file)
    return "".join(
        line for each in classes[-1:] for line in lines[each.lineno - 1 : each.end_lineno]
    )


def setters(file: str, number: int, name: str) -> list[int]:
    """In the class that holds a line, those that set an attribute or a variable of this name."""
    classes = [each for each in _around(file, number) if isinstance(each, ast.ClassDef)]
    statements = (s for each in classes[-1:] for s in ast.walk(each) if isinstance(s, _SIMPLE))
    return sorted(each.lineno for each in statements if each.value and name in _set_by(each))


def _set_by(statement: ast.AST) -> set[str]:
    """A buffer is set by a call that is given its name."""
    names = set()
    for node in ast.walk(statement):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(getattr(node, "id", None) or getattr(node, "attr", ""))
        elif isinstance(statement, ast.Expr) and isinstance(node, ast.Call) and len(node.args) > 1:
            names.add(str(getattr(node.args[0], "value", "")))
    return names
