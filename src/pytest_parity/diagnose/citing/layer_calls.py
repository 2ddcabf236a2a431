"""Finds in the source where a layer is called, or where it should have been."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from ...backends.programs import SourceLine
from ...core.modules import Inventory, ancestors
from ...weights.layers.module_map import ModuleMap
from . import origins, statements, variables


class Use(NamedTuple):
    """A line of a holder's code that reads the attribute which leads to a layer."""

    holder: str
    line: SourceLine


def ports_of(module: str, modules: ModuleMap) -> list[str]:
    """The candidate's layers that have weights of this module of the reference."""
    ports = []
    for layer in modules.cand.layers:
        holder = modules.holder(layer.path)
        if holder is not None and module in ancestors(holder):
            ports.append(layer.path)
    return ports


def uses_of(path: str, model: Inventory) -> Iterator[Use]:
    """For each holder with code of its own, from the innermost: its first such line."""
    for holder in list(ancestors(path))[1:]:
        if lines := list(filter(_may_call, _lines_using(holder, path, model))):
            yield Use(holder, lines[0])


def why_never_called(module: str, modules: ModuleMap, calls: Mapping[str, int]) -> list[SourceLine]:
    """The lines that decide whether the port of a module runs, in the innermost holder that ran."""
    ports = ports_of(module, modules)
    if not ports or any(calls.get(port) for port in ports):
        return []
    holder = next(path for path in ancestors(ports[0]) if calls.get(path) or not path)
    lines = []
    for use in _lines_using(holder, ports[0], modules.cand):
        for call in _calls_from(use):
            lines += [call, *_deciding(call)]
    return list(dict.fromkeys(lines))


def repeated_calls(path: str, modules: ModuleMap, calls: Mapping[str, int]) -> list[SourceLine]:
    """The lines that call a layer around this one, if that runs more often than its holder."""
    layers = [layer for layer in ancestors(path) if calls.get(layer) or not layer]
    for layer, holder in pairwise(layers):
        if calls[layer] > max(calls.get(holder, 0), 1):
            lines = list(filter(_may_call, _lines_using(holder, layer, modules.cand)))
            return lines[::-1] if len(lines) > 1 else []
    return []


def _lines_using(holder: str, path: str, model: Inventory) -> list[SourceLine]:
    source = origins.own_source(model.by_path.get(holder))
    function = _function_from(source) if source else None
    if source is None or function is None:
        return []
    attribute = path.removeprefix(holder).lstrip(".").partition(".")[0]
    # The call may have been moved to another method, but the one that runs comes first.
    for code in (function, *_other_methods(source.file, function)):
        numbers = _lines_reading(code, attribute)
        if numbers:
            return [SourceLine(source.file, number) for number in numbers]
    return []


def _may_call(line: SourceLine) -> bool:
    """A condition or an assertion only asks something about a layer."""
    statement = statements.within_function(line.file, line.number)[-1]
    return not isinstance(statement, ast.If | ast.Assert)


def _function_from(source: SourceLine) -> ast.FunctionDef | None:
    """A layer's source is the line of its function's first decorator, if that has any."""
    holder = statements.class_at(source.file, source.number)
    methods = (node for node in getattr(holder, "body", ()) if isinstance(node, ast.FunctionDef))
    return next((method for method in methods if method.lineno >= source.number), None)


def _other_methods(file: str, function: ast.FunctionDef) -> list[ast.FunctionDef]:
    """Those of its class that it names."""
    holder = statements.class_at(file, function.lineno)
    methods = (node for node in getattr(holder, "body", ()) if isinstance(node, ast.FunctionDef))
    return [method for method in methods if _lines_reading(function, method.name)]


def _lines_reading(function: ast.FunctionDef, attribute: str) -> list[int]:
    """Those with `self.ATTRIBUTE`."""
    nodes = (node for node in ast.walk(function) if isinstance(node, ast.Attribute))
    reads = (node for node in nodes if node.attr == attribute and isinstance(node.ctx, ast.Load))
    return sorted({node.lineno for node in reads if ast.unparse(node.value) == "self"})


def _calls_from(use: SourceLine) -> list[SourceLine]:
    """The line itself or, if it begins a loop over layers, the calls of those."""
    loop = statements.within_function(use.file, use.number)[-1]
    if not isinstance(loop, ast.For):
        return [use]
    items = {node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
    calls = (node for node in ast.walk(loop) if isinstance(node, ast.Call))
    numbers = [call.lineno for call in calls if ast.unparse(call.func) in items]
    return [SourceLine(use.file, number) for number in numbers or _gap_in(loop)]


def _gap_in(loop: ast.For) -> list[int]:
    """A loop that calls none of its layers, and where it is left empty or else where it ends."""
    empty = [node.lineno for node in ast.walk(loop) if isinstance(node, ast.Pass)]
    return [loop.lineno, *(empty or [loop.body[-1].lineno])]


def _deciding(call: SourceLine) -> Iterator[SourceLine]:
    """The condition that a call is under, and the lines that surely set what that reads."""
    blocks = statements.within_function(call.file, call.number)[:-1]
    condition = next((node for node in reversed(blocks) if isinstance(node, ast.If)), None)
    if condition is None:
        return
    yield SourceLine(call.file, condition.lineno)
    for name in variables.names_read(condition.test):
        setters, _ = variables.reaching(call.file, condition.lineno, name)
        yield from (SourceLine(call.file, setter.lineno) for setter in setters[-1:])
