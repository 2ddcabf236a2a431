"""Walks the syntax tree of a forward pass, and calls back for each layer that it would call.

An expression's value is the set of weighted layers that it came from, a list of values, or a
`StaticValue` such as a sublayer. A branch that cannot be decided is taken both ways, and a loop of
unknown length runs once.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from functools import lru_cache, partial
from typing import Any, Callable, Dict, List, NamedTuple, Sized

from .flow_values import (
    NOTHING,
    StaticValue,
    enumerated,
    fold,
    items_of,
    merge,
    picked,
    sources,
    zipped,
)

# What these give depends on a tensor's shape or type, but not on its values.
_BLIND = {
    "shape", "size", "dim", "ndim", "dtype", "device", "len", "isinstance", "zeros_like",
    "ones_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty",
}  # fmt: skip
# Methods that put their arguments into the object that they are called on.
_ADDING = ("append", "extend", "insert", "update", "add_")
# Methods that list the layers in a container.
_LISTING = ("items", "values", "children")
# Functions that call the layer that they are handed. Others only look at it.
_CALLERS = re.compile("checkpoint|remat|recompute|scan|loop|map|rnn|chunk")
# What such a function passes on is not known, so its callee gets every value in so many places.
_UNKNOWN_ARGUMENTS = 8
_MAX_DEPTH = 40
# A counted loop that reaches no new layer for this long is over time steps.
_FRUITLESS_TURNS = 8

# Beside a function's variables, its scope holds what it has returned, and itself with its `self`.
_RETURNED, _FUNCTION = "<return>", "<function>"

Variables = Dict[Any, Any]
# Walks into one call, given its arguments and its keywords, and gives the value of its result.
Follower = Callable[[List[Any], Dict[str, Any]], Any]


class _Closure(NamedTuple):
    node: Any
    scope: Variables


class _CallSite(NamedTuple):
    """A call, with the values of its parts."""

    name: str  # the last in what is called: `relu` for `F.relu(x)`
    callee: Any
    args: list[Any]
    keywords: dict[str, Any]

    @property
    def given(self) -> list[Any]:
        return [*self.args, *self.keywords.values()]


class SourceWalk:
    def __init__(
        self, follower_of: Callable[[Any], Follower | None], reached: Sized, steps: int
    ) -> None:
        """`follower_of` follows layers, and adds them to `reached`. `steps` is a limit."""
        self._follower_of_layer, self._reached, self._steps_left = follower_of, reached, steps
        self._assigned: dict[tuple[int, str], Any] = {}  # attributes, by their owner's id and name
        self._depth = 0

    def enter(self, function: Any, owner: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        """The value that a method of `owner` returns."""
        function = inspect.unwrap(getattr(function, "python_function", function))
        node = _parsed(function)
        if not isinstance(node, ast.FunctionDef):
            return sources([*args, *keywords.values()])
        scope = {_FUNCTION: (function, owner)}
        return self._invoke(_Closure(node, scope), [StaticValue(owner), *args], keywords)

    def _invoke(self, closure: _Closure, args: list[Any], keywords: dict[str, Any]) -> Any:
        if self._depth > _MAX_DEPTH:
            return sources(args)
        parameters = closure.node.args
        names = [name.arg for name in parameters.posonlyargs + parameters.args]
        scope = {**closure.scope, _RETURNED: None, **dict(zip(names, args)), **keywords}
        if parameters.vararg:
            scope[parameters.vararg.arg] = sources(args[len(names) :])
        self._depth += 1
        try:
            if isinstance(closure.node, ast.Lambda):
                return self._value(closure.node.body, scope)
            self._block(closure.node.body, scope)
            return scope[_RETURNED] or NOTHING
        finally:
            self._depth -= 1

    # Statements. A method that returns a flag tells whether they always leave their function.

    def _block(self, statements: list[Any], scope: Variables) -> bool:
        return any(self._statement(node, scope) for node in statements)

    def _statement(self, node: Any, scope: Variables) -> bool:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise RuntimeError("the forward pass is too long to follow")
        if isinstance(node, ast.If):
            return self._branch(node, scope)
        if isinstance(node, ast.With):
            return self._block(node.body, scope)
        if isinstance(node, ast.Return):
            scope[_RETURNED] = merge(scope[_RETURNED], self._value(node.value, scope))
        elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
            self._assignment(node, scope)
        elif isinstance(node, ast.For):
            self._loop(node, scope)
        elif isinstance(node, (ast.While, ast.Try)):  # the body may not run, or not to its end
            self._block(node.body, scope)
        elif isinstance(node, ast.FunctionDef):
            scope[node.name] = _Closure(node, scope)
        elif isinstance(node, ast.Expr):
            self._value(node.value, scope)
        return isinstance(node, (ast.Return, ast.Raise))

    def _branch(self, node: ast.If, scope: Variables) -> bool:
        test = fold("bool", [self._value(node.test, scope)])
        if test is not None:
            return self._block(node.body if test.value else node.orelse, scope)
        if_true, if_false = dict(scope), dict(scope)
        true_leaves = self._block(node.body, if_true)
        false_leaves = self._block(node.orelse, if_false)
        # A way that leaves the function hands on what it returned, but none of its variables.
        for name in {*if_true, *if_false}:
            scope[name] = merge(
                None if true_leaves else if_true.get(name),
                None if false_leaves else if_false.get(name),
            )
        scope[_RETURNED] = merge(if_true[_RETURNED], if_false[_RETURNED])
        return true_leaves and false_leaves

    def _loop(self, node: ast.For, scope: Variables) -> None:
        fruitless_turns = 0
        for item in items_of(self._value(node.iter, scope)):
            reached_before = len(self._reached)
            self._assign(node.target, item, scope)
            self._block(node.body, scope)
            is_counter = isinstance(item, StaticValue) and isinstance(item.value, int)
            if is_counter and len(self._reached) == reached_before:
                fruitless_turns += 1
            else:
                fruitless_turns = 0
            if fruitless_turns > _FRUITLESS_TURNS:
                break

    def _assignment(self, node: Any, scope: Variables) -> None:
        value = self._value(node.value, scope)
        if isinstance(node, ast.AugAssign):
            value = sources([value, self._value(node.target, scope)])
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        for target in targets:
            self._assign(target, value, scope)

    def _assign(self, target: Any, value: Any, scope: Variables) -> None:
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
            if isinstance(owner, StaticValue) and isinstance(target, ast.Attribute):
                self._assigned[id(owner.value), target.attr] = value
            else:  # after `x[i] = y`, all of `x` depends on `y`
                self._assign(target.value, sources([owner, value]), scope)

    # Expressions.

    def _value(self, node: Any, scope: Variables) -> Any:
        if node is None:
            return StaticValue(None)
        if isinstance(node, ast.Constant):
            return StaticValue(node.value)
        if isinstance(node, ast.Name):
            return _variable(scope, node.id)
        if isinstance(node, ast.Attribute):
            return self._attribute(self._value(node.value, scope), node.attr)
        if isinstance(node, ast.Call):
            return self._call(node, scope)
        if isinstance(node, ast.Lambda):
            return _Closure(node, scope)
        if isinstance(node, ast.IfExp):
            return self._conditional(node, scope)
        if isinstance(node, (ast.ListComp, ast.GeneratorExp, ast.DictComp)):
            return self._comprehension(node, scope)
        return self._compound(node, scope)

    def _values(self, nodes: list[Any], scope: Variables) -> list[Any]:
        return [self._value(node, scope) for node in nodes]

    def _conditional(self, node: ast.IfExp, scope: Variables) -> Any:
        test = fold("bool", [self._value(node.test, scope)])
        if test is None:
            return merge(self._value(node.body, scope), self._value(node.orelse, scope))
        return self._value(node.body if test.value else node.orelse, scope)

    def _comprehension(self, node: Any, scope: Variables) -> list[Any]:
        """Only its first `for` is followed. Of a dict, only the values are kept."""
        loop = node.generators[0]
        element = node.value if isinstance(node, ast.DictComp) else node.elt
        inner = dict(scope)
        values = []
        for item in items_of(self._value(loop.iter, scope)):
            self._assign(loop.target, item, inner)
            values.append(self._value(element, inner))
        return values

    def _compound(self, node: Any, scope: Variables) -> Any:
        """A tuple, a slice, an index, or an operator with its operands."""
        if isinstance(node, (ast.Tuple, ast.List)):
            return self._values(node.elts, scope) or NOTHING
        if isinstance(node, ast.Slice):
            bounds = self._values([node.lower, node.upper, node.step], scope)
            return fold("slice", bounds) or NOTHING
        operation, operand_nodes = _operation_of(node)
        operands = self._values(operand_nodes, scope)
        if isinstance(node, ast.Subscript) and isinstance(operands[0], list):
            return picked(operands[0], operands[1:])
        return fold(operation, operands) or sources(operands)

    def _attribute(self, owner: Any, name: str) -> Any:
        if not isinstance(owner, StaticValue):
            return NOTHING if name in _BLIND else sources([owner])
        if (id(owner.value), name) in self._assigned:
            return self._assigned[id(owner.value), name]
        # A weighted layer's own properties may compute, and spectral norm's even changes state.
        if name == "weight" and isinstance(getattr(type(owner.value), name, None), property):
            return NOTHING
        return fold("getattr", [owner, StaticValue(name)]) or NOTHING

    # Calls.

    def _call(self, node: ast.Call, scope: Variables) -> Any:
        call = self._call_site(node, scope)
        if isinstance(node.func, ast.Attribute):
            receiver = node.func.value
            if _is_super(receiver):
                function, owner = scope[_FUNCTION]
                inherited = _inherited(function, owner, call.name)
                return self.enter(inherited, owner, call.args, call.keywords)
            if call.name in _ADDING:
                self._assign(receiver, sources([call.callee, *call.given]), scope)
            if call.name in _LISTING and isinstance(call.callee, StaticValue):
                return fold(call.name, [call.callee]) or NOTHING
        follow = self._follower(call.callee)
        if follow:
            return follow(call.args, call.keywords)
        result = _builtin(call) if isinstance(node.func, ast.Name) else None
        return self._unknown_call(call) if result is None else result

    def _call_site(self, node: ast.Call, scope: Variables) -> _CallSite:
        return _CallSite(
            name=getattr(node.func, "attr", None) or getattr(node.func, "id", ""),
            callee=self._value(node.func, scope),
            args=self._values(node.args, scope),
            keywords={word.arg or "**": self._value(word.value, scope) for word in node.keywords},
        )

    def _unknown_call(self, call: _CallSite) -> frozenset[str]:
        """Its result depends on all that it is given, and on what it may call with that."""
        if call.name in _BLIND:
            return NOTHING
        result = sources([call.callee, *call.given])
        calls_layers = _CALLERS.search(call.name)
        for argument in call.given:
            may_be_called = calls_layers or isinstance(argument, _Closure)
            follow = self._follower(argument) if may_be_called else None
            if follow:
                result = sources([follow([result] * _UNKNOWN_ARGUMENTS, {})])
        return result

    def _follower(self, callee: Any) -> Follower | None:
        if isinstance(callee, _Closure):
            return partial(self._invoke, callee)
        if isinstance(callee, StaticValue):
            return self._follower_of_layer(callee.value)
        return None


@lru_cache(maxsize=512)
def _parsed(function: Any) -> ast.stmt | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None


def _variable(scope: Variables, name: str) -> Any:
    value = scope.get(name)
    return NOTHING if value is None else value


def _operation_of(node: ast.AST) -> tuple[str, list[ast.AST]]:
    """Its name as `fold` knows it, such as "Add" or "Subscript", and its operands."""
    operators, operands = [], []
    for child in ast.iter_child_nodes(node):
        if child._fields:
            operands.append(child)
        elif not isinstance(child, ast.expr_context):
            operators.append(type(child).__name__)
    return " ".join(operators) or type(node).__name__, operands


def _builtin(call: _CallSite) -> Any:
    """The result of one of Python's own functions. None if it is not known."""
    if call.name == "zip" and call.args:
        return zipped(call.args)
    if call.name == "enumerate" and call.args:
        return enumerated(call.args[0])
    return fold(call.name, call.args)


def _is_super(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super"


def _inherited(function: Any, owner: Any, name: str) -> Any:
    """What `super().name` is within `function`, or None."""
    classes = type(owner).__mro__
    class_names = [cls.__name__ for cls in classes]
    defining_class = function.__qualname__.split(".")[-2:][0]
    if defining_class not in class_names:
        return None
    for cls in classes[class_names.index(defining_class) + 1 :]:
        if name in vars(cls):
            return vars(cls)[name]
    return None
