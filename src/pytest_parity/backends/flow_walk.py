"""Walks the syntax tree of a forward pass, and calls back for each layer that it would call.

An expression's value is the set of weighted layers that it came from, a tuple of values, or a
`Known` object such as a sublayer. A branch that cannot be decided is taken both ways, and a loop of
unknown length runs once.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from functools import lru_cache
from typing import Any, Callable, Dict, List, NamedTuple, Sized

from .flow_values import NOTHING, Known, fold, items_of, merge, sources, zipped

# What these give depends on a tensor's shape or type, but not on its values.
_BLIND = {
    "shape", "size", "dim", "ndim", "dtype", "device", "len", "isinstance", "zeros_like",
    "ones_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty",
}  # fmt: skip
# Functions that call the layer that they are handed. Others only look at it.
_CALLERS = re.compile("checkpoint|remat|recompute|scan|loop|map|rnn|chunk")
_MAX_DEPTH = 40
# A counted loop that reaches no new layer for this long is over time steps.
_IDLE_TURNS = 8

Side = Callable[[List[Any], Dict[str, Any]], Any]


class _Closure(NamedTuple):
    node: Any
    scope: dict[Any, Any]


class Walk:
    def __init__(self, runner: Callable[[Any], Side | None], reached: Sized, steps: int) -> None:
        """`runner` follows a layer or its method, adding to `reached`. `steps` is a limit."""
        self._layer_runner, self._reached, self._steps_left = runner, reached, steps
        self._stored: dict[tuple[int, str], Any] = {}
        self._depth = 0

    def enter(self, function: Any, owner: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        function = inspect.unwrap(getattr(function, "python_function", function))
        node = _parsed(function)
        if not isinstance(node, ast.FunctionDef):
            return sources([*args, *keywords.values()])
        scope = {"<function>": (function, owner)}
        return self._invoke(_Closure(node, scope), [Known(owner), *args], keywords)

    def _invoke(self, closure: _Closure, args: list[Any], keywords: dict[str, Any]) -> Any:
        if self._depth > _MAX_DEPTH:
            return sources(args)
        parameters = closure.node.args
        names = [name.arg for name in parameters.posonlyargs + parameters.args]
        scope = {**closure.scope, "<return>": None, **dict(zip(names, args)), **keywords}
        if parameters.vararg:
            scope[parameters.vararg.arg] = sources(args[len(names) :])
        self._depth += 1
        try:
            if isinstance(closure.node, ast.Lambda):
                return self._value(closure.node.body, scope)
            self._block(closure.node.body, scope)
            return merge(scope["<return>"], None) or NOTHING
        finally:
            self._depth -= 1

    def _block(self, statements: list[Any], scope: dict[Any, Any]) -> bool:
        """Returns whether the block always leaves its function."""
        return any(self._statement(node, scope) for node in statements)

    def _statement(self, node: Any, scope: dict[Any, Any]) -> bool:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise RuntimeError("the forward pass is too long to follow")
        if isinstance(node, (ast.Return, ast.Raise)):
            if isinstance(node, ast.Return):
                scope["<return>"] = merge(scope["<return>"], self._value(node.value, scope))
            return True
        if isinstance(node, ast.If):
            return self._branch(node, scope)
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
            value = self._value(node.value, scope)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(node, ast.AugAssign):
                    value = sources([value, self._value(target, scope)])
                self._assign(target, value, scope)
        elif isinstance(node, ast.For):
            idle = 0
            for item in items_of(self._value(node.iter, scope)):
                reached = len(self._reached)
                self._assign(node.target, item, scope)
                self._block(node.body, scope)
                counting = isinstance(item, Known) and isinstance(item.value, int)
                idle = idle + 1 if counting and len(self._reached) == reached else 0
                if idle > _IDLE_TURNS:
                    break
        elif isinstance(node, (ast.While, ast.With, ast.Try)):
            return self._block(node.body, scope) and isinstance(node, ast.With)
        elif isinstance(node, ast.FunctionDef):
            scope[node.name] = _Closure(node, scope)
        elif isinstance(node, ast.Expr):
            self._value(node.value, scope)
        return False

    def _branch(self, node: ast.If, scope: dict[Any, Any]) -> bool:
        test = fold("bool", [self._value(node.test, scope)])
        if test is not None:
            return self._block(node.body if test.value else node.orelse, scope)
        ways = [dict(scope), dict(scope)]
        ended = [self._block(node.body, ways[0]), self._block(node.orelse, ways[1])]
        for name in {*ways[0], *ways[1]}:
            alive = [
                way.get(name) for way, end in zip(ways, ended) if not end or name == "<return>"
            ]
            scope[name] = merge(alive[0], alive[-1]) if alive else None
        return all(ended)

    def _assign(self, target: Any, value: Any, scope: dict[Any, Any]) -> None:
        if isinstance(target, ast.Name):
            scope[target.id] = value
        elif isinstance(target, (ast.Tuple, ast.List)):
            parts = items_of(value)
            if len(parts) != len(target.elts):
                parts = [sources([value])] * len(target.elts)
            for element, part in zip(target.elts, parts):
                self._assign(element, part, scope)
        elif isinstance(target, (ast.Attribute, ast.Subscript, ast.Starred)):
            owner = self._value(target.value, scope)
            if isinstance(owner, Known) and isinstance(target, ast.Attribute):
                self._stored[id(owner.value), target.attr] = value
            else:
                self._assign(target.value, sources([owner, value]), scope)

    def _value(self, node: Any, scope: dict[Any, Any]) -> Any:
        def of(child: Any) -> Any:
            return self._value(child, scope)

        if node is None or isinstance(node, ast.Constant):
            return Known(node and node.value)
        if isinstance(node, ast.Name):
            return NOTHING if scope.get(node.id) is None else scope[node.id]
        if isinstance(node, ast.Attribute):
            return self._attribute(of(node.value), node.attr)
        if isinstance(node, ast.Call):
            return self._call(node, scope)
        if isinstance(node, ast.Lambda):
            return _Closure(node, scope)
        if isinstance(node, (ast.Tuple, ast.List)):
            return [of(element) for element in node.elts] or NOTHING
        if isinstance(node, ast.IfExp):
            test = fold("bool", [of(node.test)])
            if test is None:
                return merge(of(node.body), of(node.orelse))
            return of(node.body if test.value else node.orelse)
        if isinstance(node, (ast.ListComp, ast.GeneratorExp, ast.DictComp)):
            inner, made = dict(scope), []
            for item in items_of(of(node.generators[0].iter)):
                self._assign(node.generators[0].target, item, inner)
                made.append(self._value(getattr(node, "elt", None) or node.value, inner))  # type: ignore[union-attr]
            return made
        if isinstance(node, ast.Slice):
            return fold("slice", [of(node.lower), of(node.upper), of(node.step)]) or NOTHING
        children = list(ast.iter_child_nodes(node))
        operands = [of(child) for child in children if child._fields]
        operators = [type(c).__name__ for c in children if not c._fields and not _is_context(c)]
        if isinstance(node, ast.Subscript) and isinstance(operands[0], list):
            operands[0], items = Known(range(len(operands[0]))), operands[0]
            index = fold("Subscript", operands)
            return items[index.value] if index and isinstance(index.value, int) else sources(items)
        return fold(" ".join(operators) or type(node).__name__, operands) or sources(operands)

    def _attribute(self, owner: Any, name: str) -> Any:
        if not isinstance(owner, Known):
            return NOTHING if name in _BLIND else sources([owner])
        if (id(owner.value), name) in self._stored:
            return self._stored[id(owner.value), name]
        # A weighted layer's own properties may compute, and spectral norm's even changes state.
        if isinstance(getattr(type(owner.value), name, None), property) and name == "weight":
            return NOTHING
        return fold("getattr", [owner, Known(name)]) or NOTHING

    def _call(self, node: ast.Call, scope: dict[Any, Any]) -> Any:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        callee = self._value(node.func, scope)
        args = [self._value(arg, scope) for arg in node.args]
        keywords = {word.arg or "**": self._value(word.value, scope) for word in node.keywords}
        given = [*args, *keywords.values()]
        if isinstance(node.func, ast.Attribute):
            receiver = node.func.value
            if isinstance(receiver, ast.Call) and getattr(receiver.func, "id", "") == "super":
                function, owner = scope["<function>"]
                return self.enter(_inherited(function, owner, name), owner, args, keywords)
            if name in ("append", "extend", "insert", "update", "add_"):
                self._assign(receiver, sources([callee, *given]), scope)
            if name in ("items", "values", "children") and isinstance(callee, Known):
                return fold(name, [callee]) or NOTHING
        run = self._runner(callee)
        if run is not None:
            return run(args, keywords)
        if isinstance(node.func, ast.Name):
            if name in ("zip", "enumerate") and args:
                return zipped(
                    [Known(range(len(items_of(args[0])))), args[0]] if name != "zip" else args
                )
            folded = fold(name, args)
            if folded is not None:
                return folded
        if name in _BLIND:
            return NOTHING
        result = sources([callee, *given])
        handed = [each for each in given if isinstance(each, _Closure) or _CALLERS.search(name)]
        for run in filter(None, map(self._runner, handed)):
            result = sources([run([result] * 8, {})])
        return result

    def _runner(self, callee: Any) -> Side | None:
        if isinstance(callee, _Closure):
            return lambda args, keywords: self._invoke(callee, args, keywords)
        return self._layer_runner(callee.value) if isinstance(callee, Known) else None


@lru_cache(maxsize=512)
def _parsed(function: Any) -> ast.stmt | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None


def _is_context(node: ast.AST) -> bool:
    return isinstance(node, ast.expr_context)


def _inherited(function: Any, owner: Any, name: str) -> Any:
    classes = list(type(owner).__mro__)
    defining = function.__qualname__.split(".")[-2:][0]
    start = next((i + 1 for i, cls in enumerate(classes) if cls.__name__ == defining), len(classes))
    return next((vars(cls)[name] for cls in classes[start:] if name in vars(cls)), None)
