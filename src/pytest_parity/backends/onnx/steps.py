"""Divides a graph into the steps that checks see as layers.

A step is one node, but for the few that exporters cut out of one layer: a product and its bias, a
norm or an activation written out in arithmetic, an int8 product with its scaling. Their inner
values have no match in the model that they came from. A step is named after its main node.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, NamedTuple

from .graph import OnnxGraph, subgraphs

PRODUCTS = ("MatMul", "MatMulInteger", "ConvInteger")
_NORM_PARTS = {"ReduceMean", "Sub", "Pow", "Add", "Sqrt", "Div", "Mul", "Reciprocal", "Cast"}
_GATES = {"Erf", "Tanh", "Sigmoid", "HardSigmoid"}
_ARITHMETIC = {"Add", "Mul", "Div", "Pow"}
# The longest way to write a norm or an activation has this many nodes before its last.
_MAX_NODES = 10
_RANDOM = ("Random", "Multinomial", "Bernoulli")
_ON_SHAPES = {
    "Gather", "Slice", "Concat", "Unsqueeze", "Squeeze", "Reshape", "Cast", "Add", "Sub", "Mul",
    "Div", "Mod", "Max", "Min", "Equal", "Where", "Sqrt", "Identity",
}  # fmt: skip
# No tensor has more axes, so a longer constant is not part of a shape.
_MAX_RANK = 8


@dataclass(frozen=True)
class OnnxStep:
    path: str
    main: int
    nodes: tuple[int, ...]  # in order, with those that prepare its weights
    inputs: tuple[str, ...]  # without constants and shapes
    outputs: tuple[str, ...]
    is_norm: bool = False
    silent: bool = False  # arithmetic on shapes


class _NodeGroup(NamedTuple):
    """The nodes of one step, without its helpers."""

    main: int
    members: list[int]  # in order
    is_norm: bool = False


def plan(graph: OnnxGraph) -> list[OnnxStep]:
    constants, helpers = _helpers(graph)
    shapes = _shapes(graph, constants)
    unseen = constants | shapes
    steps, paths = [], {""}
    for group in _groups(graph, constants, helpers):
        nodes = _with_helpers(graph, group.members, helpers)
        inputs = tuple(name for name in _entering(graph, nodes) if name not in unseen)
        outputs = tuple(filter(None, graph.nodes[group.members[-1]].output))
        path = _unique_path(graph, group.main, paths)
        paths.add(path)
        silent = shapes.issuperset(outputs)
        steps.append(OnnxStep(path, group.main, nodes, inputs, outputs, group.is_norm, silent))
    return steps


def _groups(graph: OnnxGraph, constants: set[str], helpers: set[int]) -> list[_NodeGroup]:
    """In the order of their last nodes. They are found backwards, as a norm is from its gain."""
    by_last: dict[int, _NodeGroup] = {}
    taken: set[int] = set()
    for index in reversed(range(len(graph.nodes))):
        if index in taken or (index in helpers and not _is_output(graph, index)):
            continue
        group = _group_around(graph, index, constants)
        taken.update(group.members)
        for member in group.members:  # a bias that follows was met first, as a group of its own
            by_last.pop(member, None)
        by_last[group.members[-1]] = group
    return [by_last[last] for last in sorted(by_last)]


def _group_around(graph: OnnxGraph, index: int, constants: set[str]) -> _NodeGroup:
    activation = _activation(graph, index, constants)
    if activation:
        gate = next(member for member in activation if graph.operator(member) in _GATES)
        return _NodeGroup(gate, activation)
    norm = _norm_before(graph, index, constants)
    followers = _followers(graph, index, constants, is_norm=bool(norm))
    return _NodeGroup(index, [*norm, index, *followers], is_norm=bool(norm))


def _entering(graph: OnnxGraph, nodes: tuple[int, ...]) -> list[str]:
    """The values that these nodes need, and that none of them makes."""
    made = {name for index in nodes for name in graph.nodes[index].output}
    needed = dict.fromkeys(name for index in nodes for name in graph.needs[index])
    return [name for name in needed if name not in made]


def _unique_path(graph: OnnxGraph, index: int, taken: set[str]) -> str:
    path: str = graph.nodes[index].name or f"{graph.operator(index)}_{index}"
    while path in taken:
        path += "_"
    return path


def _is_output(graph: OnnxGraph, index: int) -> bool:
    return any(name in graph.outputs for name in graph.nodes[index].output)


def _helpers(graph: OnnxGraph) -> tuple[set[str], set[int]]:
    """The values that no input affects, and the nodes that run as part of each of their users."""
    constants = set(graph.stored)
    scales: set[str] = set()
    helpers: set[int] = set()
    for index, node in enumerate(graph.nodes):
        varying = set(graph.needs[index]) - constants
        if not varying and not node.op_type.startswith(_RANDOM) and not subgraphs(node):
            constants.update(node.output)
            helpers.add(index)
        elif node.op_type == "DynamicQuantizeLinear":  # it rounds the input of an int8 product
            scales.add(node.output[1])
            helpers.add(index)
        elif node.op_type == "Mul" and varying <= scales:  # that scale, times the weight's
            helpers.add(index)
    return constants, helpers


def _shapes(graph: OnnxGraph, constants: set[str]) -> set[str]:
    """The values that follow from the sizes of tensors alone."""
    shapes: set[str] = set()
    for node, needs in zip(graph.nodes, graph.needs):
        varying = set(needs) - constants
        is_from_shapes = node.op_type in _ON_SHAPES and bool(varying) and varying <= shapes
        if node.op_type in ("Shape", "Size") or (is_from_shapes and _are_short(graph, needs)):
            shapes.update(node.output)
    return shapes - set(graph.outputs)


def _are_short(graph: OnnxGraph, names: list[str]) -> bool:
    return all(graph.size(name) <= _MAX_RANK for name in names if name in graph.stored)


def _with_helpers(graph: OnnxGraph, members: list[int], helpers: set[int]) -> tuple[int, ...]:
    nodes, waiting = set(members), list(members)
    while waiting:
        for name in graph.needs[waiting.pop()]:
            maker = graph.makers.get(name, -1)
            if maker in helpers and maker not in nodes:
                nodes.add(maker)
                waiting.append(maker)
    return tuple(sorted(nodes))


def _followers(graph: OnnxGraph, index: int, constants: set[str], is_norm: bool) -> list[int]:
    """The nodes that finish a weighted node's work."""
    if not constants.intersection(graph.nodes[index].input[:2]):
        return []
    followers, latest = [], index
    for operator in _finishing_operators(graph.operator(index), is_norm):
        user = graph.sole_user(latest)
        if user is None or graph.operator(user) != operator:
            break
        # An Add of anything but a bias, as of a residual, is a step of its own.
        if operator == "Add" and not _vectors_of(graph, user, constants):
            break
        followers.append(user)
        latest = user
    return followers


def _finishing_operators(operator: str, is_norm: bool) -> list[str]:
    if operator == "Gather":
        return ["DequantizeLinear"]
    if operator not in PRODUCTS and not is_norm:
        return []
    return ["Cast", "Mul", "Add"] if operator.endswith("Integer") else ["Add"]


def _vectors_of(graph: OnnxGraph, index: int, constants: set[str]) -> list[str]:
    """Those of a node's inputs that may be a gain or a bias."""
    return [name for name in graph.needs[index] if _is_vector(graph, name, constants)]


def _is_vector(graph: OnnxGraph, name: str, constants: set[str]) -> bool:
    while name in constants and name not in graph.stored and graph.needs[graph.makers[name]]:
        name = graph.needs[graph.makers[name]][0]
    if name not in graph.stored:
        return False
    shape = graph.shape(name)  # an exporter may have folded it to (channels, 1, 1)
    return len(shape) == 1 or (len(shape) > 1 and shape[0] == graph.size(name) > 1)


def _segments(
    graph: OnnxGraph, index: int, constants: set[str], allowed: set[str]
) -> Iterator[tuple[list[int], set[str]]]:
    """Ever longer runs of nodes that serve only this one, each with the values that enter it."""
    members, frontier = [index], set(graph.needs[index]) - constants
    while frontier and len(members) <= _MAX_NODES:
        latest = max(graph.makers.get(name, -1) for name in frontier)
        if latest < 0 or graph.operator(latest) not in allowed:
            return
        name = graph.nodes[latest].output[0]
        if name in graph.outputs or not set(graph.users[name]) <= set(members):
            return
        members = [latest, *members]
        frontier = (frontier - {name}) | (set(graph.needs[latest]) - constants)
        yield members, frontier


def _norm_before(graph: OnnxGraph, index: int, constants: set[str]) -> list[int]:
    """If this node applies a norm's gain, the nodes that normalise."""
    if graph.operator(index) != "Mul" or len(_vectors_of(graph, index, constants)) != 1:
        return []
    return _group_norm(graph, index, constants) or _norm_in_arithmetic(graph, index, constants)


def _norm_in_arithmetic(graph: OnnxGraph, index: int, constants: set[str]) -> list[int]:
    """A layer norm ends as an RMS norm does, so a match may grow by the nodes that centre."""
    norm: list[int] = []
    for members, frontier in _segments(graph, index, constants, _NORM_PARTS):
        normalising = members[:-1]
        if norm:
            further_back = normalising[: -len(norm)]
            if not any(_centres(graph, member) for member in further_back):
                break
        operators = set(map(graph.operator, members))
        if len(frontier) == 1 and {"ReduceMean", "Sqrt"} <= operators:
            norm = normalising
    return norm


def _group_norm(graph: OnnxGraph, index: int, constants: set[str]) -> list[int]:
    """Before opset 21, each group is reshaped to one channel of an instance norm."""
    value = next((name for name in graph.needs[index] if name not in constants), "")
    members, user = [], index
    for operator in ("Reshape", "InstanceNormalization", "Reshape"):
        maker = graph.makers.get(value)
        if maker is None or graph.operator(maker) != operator or graph.sole_user(maker) != user:
            return []
        members.append(maker)
        value, user = graph.nodes[maker].input[0], maker
    return members[::-1]


def _activation(graph: OnnxGraph, index: int, constants: set[str]) -> list[int]:
    """The nodes that end here, if they multiply a value by a gate of itself, as GELU does."""
    if graph.operator(index) != "Mul":
        return []
    # Going back, the value and its gate are two for a while, and then come from one.
    has_forked = len(set(graph.needs[index]) - constants) > 1
    for members, frontier in _segments(graph, index, constants, _GATES | _ARITHMETIC):
        if _have_weights(graph, members):
            break
        if len(frontier) > 1:
            has_forked = True
        has_gate = not _GATES.isdisjoint(map(graph.operator, members))
        if has_gate and has_forked and len(frontier) == 1:
            return members
    return []


def _have_weights(graph: OnnxGraph, members: list[int]) -> bool:
    """An activation's own constants are single numbers."""
    needed = (name for member in members for name in graph.needs[member])
    return any(name in graph.stored and graph.size(name) > 1 for name in needed)


def _centres(graph: OnnxGraph, index: int) -> bool:
    """Whether the node subtracts a mean."""
    makers = [graph.makers[name] for name in graph.needs[index] if name in graph.makers]
    return graph.operator(index) == "Sub" and "ReduceMean" in map(graph.operator, makers)
