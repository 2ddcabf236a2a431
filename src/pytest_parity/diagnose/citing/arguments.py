"""Reads the calls on a stack: what each passes for which parameter, and which of those look wrong.

A value that is passed down wrongly leaves no operation to cite. But code tends to name a variable
after the parameter that it is for, so `mask=length` stands out, the more so if `mask` goes unused.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import NamedTuple

from ...backends.programs import SourceLine, Stack
from ...core.names import affinity, words
from . import statements, variables

SHARED_WORD = 2  # the affinity of two names with one word in common
# With this many arguments that are named after their parameters, one that is not stands out.
ENOUGH_ALIKE = 3


class WrittenCall(NamedTuple):
    file: str
    number: int
    passed: dict[str, ast.expr]  # by parameter, where that is known
    by_position: tuple[str, ...] = ()
    omitted: tuple[str, ...] = ()  # the parameters that are left at their defaults

    @property
    def line(self) -> SourceLine:
        return SourceLine(self.file, self.number)

    def line_of(self, parameter: str) -> SourceLine:
        """That of the argument, or of the call if it passes none."""
        argument = self.passed.get(parameter)
        return SourceLine(self.file, argument.lineno) if argument else self.line

    def variables(self) -> dict[str, str]:
        """The arguments that are one variable, by parameter."""
        return {
            parameter: argument.id
            for parameter, argument in self.passed.items()
            if isinstance(argument, ast.Name) and argument.id != "self"
        }


def without_wrappers(stack: Stack) -> Stack:
    """The frames of Python, but for those of decorators, which pass on what they are given."""
    in_python = (frame for frame in stack if not frame.text)
    return tuple(f for f in in_python if "*args" not in statements.text_of(f.file, f.number))


def calls_on(stack: Stack) -> Iterator[WrittenCall]:
    """The innermost first."""
    for inner, outer in pairwise(without_wrappers(stack)):
        if call := call_between(outer, inner):
            yield call


def call_between(outer: SourceLine, inner: SourceLine) -> WrittenCall | None:
    """The call on one frame's line that entered the function of the next."""
    callee = statements.function_at(inner.file, inner.number)
    return _call_of(callee, outer) if callee else None


def _call_of(callee: ast.FunctionDef, line: SourceLine) -> WrittenCall | None:
    statement = statements.statement_at(line.file, line.number)
    nodes = [node for node in _calls_in(statement) if node.lineno == line.number]
    node = _likeliest_call(nodes, callee)
    if node is None:
        return None
    parameters = variables.parameters(callee)
    in_place = list(takewhile(lambda argument: not isinstance(argument, ast.Starred), node.args))
    by_position = dict(zip(parameters, in_place))
    passed = {**by_position, **_keywords(node)}
    omitted = tuple(parameter for parameter in parameters if parameter not in passed)
    if len(in_place) < len(node.args):  # a starred argument may fill any of them
        omitted = ()
    return WrittenCall(line.file, node.lineno, passed, tuple(by_position), omitted)


def calls_by_keyword(file: str, function: ast.FunctionDef) -> Iterator[WrittenCall]:
    """All of a function's. What they enter is not known, so neither are positional parameters."""
    for node in _calls_in(function):
        if node.keywords:
            yield WrittenCall(file, node.lineno, _keywords(node))


def passing_over_a_value(call: WrittenCall) -> Iterator[SourceLine]:
    """Where a variable that suits a parameter is never used, and another or none is passed."""
    given = {**dict.fromkeys(call.omitted, ""), **call.variables()}
    for parameter, variable in given.items():
        if variable == parameter:
            continue
        # Where nothing is passed, a shared word such as "states" is too little to go by.
        least = _fit(variable, parameter) if variable else _fit(parameter, parameter)
        rivals = [
            rival
            for rival in _rivals(call, parameter, least)
            if _fit(rival, parameter) > least or _last_word(rival) == _last_word(parameter)
        ]
        if any(variables.is_wasted(call.file, call.number, rival) for rival in rivals):
            yield call.line_of(parameter)


def misnamed(call: WrittenCall) -> Iterator[SourceLine]:
    """The arguments whose names have nothing of their parameter's, where that is unusual."""
    given = call.variables()
    strangers = [parameter for parameter in given if not _suits(given[parameter], parameter)]
    is_odd_one_out = len(strangers) == 1 and len(given) > ENOUGH_ALIKE
    for parameter in strangers:
        # Whoever writes a keyword sees the other name, and so has mostly meant it.
        stands_out = is_odd_one_out and parameter in call.by_position
        if stands_out or _rivals(call, parameter, SHARED_WORD):
            yield call.line_of(parameter)


def shadowing(call: WrittenCall) -> Iterator[SourceLine]:
    """Where the caller has a variable of the parameter's very name, and passes an unlike one."""
    for parameter, variable in call.variables().items():
        if not _suits(variable, parameter) and parameter in _rivals(call, parameter, SHARED_WORD):
            yield call.line_of(parameter)


def _rivals(call: WrittenCall, parameter: str, least_fit: int) -> list[str]:
    """The variables that suit a parameter, and that the call does not pass where they belong."""
    placed = {name for other, name in call.variables().items() if _suits(name, other)}
    return [
        name
        for name in variables.known_at(call.file, call.number)
        if name not in placed and _fit(name, parameter) >= max(least_fit, SHARED_WORD)
    ]


def _suits(variable: str, parameter: str) -> bool:
    return variable == parameter or _fit(variable, parameter) > 0


def _last_word(name: str) -> str:
    """It says what the thing is: a `padding_mask` is a mask, and a `mask_length` is not."""
    return name.rpartition("_")[2]


def _fit(variable: str, parameter: str) -> int:
    return affinity(words(parameter), words(variable))


def _likeliest_call(nodes: list[ast.Call], callee: ast.FunctionDef) -> ast.Call | None:
    """A layer is not called by the name of its `forward`, so its line may leave a doubt."""
    by_name = [node for node in nodes if ast.unparse(node.func).rpartition(".")[2] == callee.name]
    # In `self.layer(x).view(shape)`, the method of a result enters no Python.
    direct = [node for node in nodes if not _calls_in(node.func)]
    fitting = by_name or direct
    # In `self.norm(self.attention(x, mask))`, only the call with more arguments can lose one.
    most = max(map(_count_of_arguments, fitting), default=0)
    fullest = [node for node in fitting if _count_of_arguments(node) == most]
    return fullest[0] if len(fullest) == 1 else None


def _count_of_arguments(node: ast.Call) -> int:
    return len(node.args) + len(node.keywords)


def _keywords(node: ast.Call) -> dict[str, ast.expr]:
    return {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}


def _calls_in(node: ast.AST | None) -> list[ast.Call]:
    return [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)] if node else []
