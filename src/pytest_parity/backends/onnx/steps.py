"""Divides a graph into the steps that checks see as layers.

A step is one node, but for the few that exporters cut out of one layer: a product and its bias, a
norm or an activation written out in arithmetic, an int8 product with its scaling. Their inner
values have no match in the model that they came from. A step is named after its main node.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

from .graph import Graph, subgraphs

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
class Step:
    path: str
    main: int
    nodes: tuple[int, ...]  # in order, with those that prepare its weights
    inputs: tuple[str, ...]  # without constants and shapes
    outputs: tuple[str, ...]
    is_norm: bool = False
    silent: bool = False  # arithmetic on shapes


def plan(graph: Graph) -> list[Step]:
    constants, helpers = _helpers(graph)
    shapes = _shapes(graph, constants)
    groups: dict[int, tuple[int, list[int], bool]] = {}
    taken: set[int] = set()
    for index in reversed(range(len(graph.nodes))):  # a norm is found from its last nodes
        if index in taken or (index in helpers and not _is_output(graph, index)):
            continue
        if activation := _activation(graph, index, constants):
            gate = next(each for each in activation if graph.nodes[each].op_type in _GATES)
            taken.update(activation)
            groups[index] = gate, activation, False
            continue
        norm = _norm_before(graph, index, constants)
        members = [*norm, index, *_followers(graph, index, constants, bool(norm))]
        taken.update(members)
        groups[max(members)] = index, members, bool(norm)  # it replaces its followers' own groups
        for follower in members[len(norm) + 1 : -1]:
            groups.pop(follower, None)

    steps, paths = [], {""}
    for last, (main, members, is_norm) in sorted(groups.items()):
        nodes = _with_helpers(graph, members, helpers)
        made = {name for index in nodes for name in graph.nodes[index].output}
        needed = dict.fromkeys(name for index in nodes for name in graph.needs[index])
        inputs = [n for n in needed if n not in made and n not in constants and n not in shapes]
        outputs = tuple(filter(None, graph.nodes[last].output))
        path = graph.nodes[main].name or f"{graph.nodes[main].op_type}_{main}"
        while path in paths:
            path += "_"
        paths.add(path)
        silent = shapes.issuperset(outputs)
        steps.append(Step(path, main, nodes, tuple(inputs), outputs, is_norm, silent))
    return steps


def _is_output(graph: Graph, index: int) -> bool:
    return any(name in graph.outputs for name in graph.nodes[index].output)


def _helpers(graph: Graph) -> tuple[set[str], set[int]]:
    """The values that no input affects, and the nodes that run as part of each of their users."""
    constants, scales, helpers = set(graph.stored), set(), set()
    for index, node in enumerate(graph.nodes):
        varying = set(graph.needs[index]) - constants
        if not varying and not node.op_type.startswith(_RANDOM) and not subgraphs(node):
            constants.update(node.output)
        elif node.op_type == "DynamicQuantizeLinear":
            scales.add(node.output[1])
        elif not (node.op_type == "Mul" and varying <= scales):
            continue
        helpers.add(index)
    return constants, helpers


def _shapes(graph: Graph, constants: set[str]) -> set[str]:
    shapes: set[str] = set()
    for node, needs in zip(graph.nodes, graph.needs):
        varying = set(needs) - constants
        small = all(graph.size(name) <= _MAX_RANK for name in needs if name in graph.stored)
        derived = node.op_type in _ON_SHAPES and small and varying and varying <= shapes
        if derived or node.op_type in ("Shape", "Size"):
            shapes.update(node.output)
    return shapes - set(graph.outputs)


def _with_helpers(graph: Graph, members: list[int], helpers: set[int]) -> tuple[int, ...]:
    found, waiting = set(members), list(members)
    while waiting:
        makers = {graph.makers.get(name, -1) for name in graph.needs[waiting.pop()]}
        waiting += (makers & helpers) - found
        found |= makers & helpers
    return tuple(sorted(found))


def _followers(graph: Graph, index: int, constants: set[str], is_norm: bool) -> list[int]:
    """The nodes that finish a weighted node's work."""
    node = graph.nodes[index]
    if not constants.intersection(node.input[:2]):
        return []
    if node.op_type == "Gather":
        expected = ["DequantizeLinear"]
    elif node.op_type in PRODUCTS or is_norm:
        expected = ["Cast", "Mul", "Add"] if node.op_type.endswith("Integer") else ["Add"]
    else:
        return []
    found = [index]
    for operator in expected:
        user = graph.sole_user(found[-1])
        if user is None or graph.nodes[user].op_type != operator:
            break
        if operator == "Add" and not any(
            _is_vector(graph, n, constants) for n in graph.needs[user]
        ):
            break
        found.append(user)
    return found[1:]


def _is_vector(graph: Graph, name: str, constants: set[str]) -> bool:
    while name in constants and name not in graph.stored and graph.needs[graph.makers[name]]:
        name = graph.needs[graph.makers[name]][0]
    if name not in graph.stored:
        return False
    shape = graph.shape(name)  # an exporter may have folded it to (channels, 1, 1)
    return len(shape) == 1 or (len(shape) > 1 and shape[0] == graph.size(name) > 1)


def _segments(
    graph: Graph, index: int, constants: set[str], allowed: set[str]
) -> Iterator[tuple[list[int], set[str]]]:
    """Ever longer runs of nodes that serve only this one, each with the values that enter it."""
    members, frontier = [index], set(graph.needs[index]) - constants
    while frontier and len(members) <= _MAX_NODES:
        latest = max(graph.makers.get(name, -1) for name in frontier)
        if latest < 0 or graph.nodes[latest].op_type not in allowed:
            return
        name = graph.nodes[latest].output[0]
        if name in graph.outputs or not set(graph.users[name]) <= set(members):
            return
        members = [latest, *members]
        frontier = (frontier - {name}) | (set(graph.needs[latest]) - constants)
        yield members, frontier


def _norm_before(graph: Graph, index: int, constants: set[str]) -> list[int]:
    """If this node applies a norm's gain, the nodes that normalise."""
    gains = [name for name in graph.needs[index] if _is_vector(graph, name, constants)]
    if graph.nodes[index].op_type != "Mul" or len(gains) != 1:
        return []
    found = _group_norm(graph, index, constants)
    if found:
        return found
    for members, frontier in _segments(graph, index, constants, _NORM_PARTS):
        if found and not any(_centres(graph, each) for each in members[: -len(found) - 1]):
            break
        operators = {graph.nodes[each].op_type for each in members}
        if len(frontier) == 1 and {"ReduceMean", "Sqrt"} <= operators:
            found = members[:-1]
    return found


def _group_norm(graph: Graph, index: int, constants: set[str]) -> list[int]:
    """Before opset 21, each group is reshaped to one channel of an instance norm."""
    found, varying = [index], [name for name in graph.needs[index] if name not in constants]
    for operator in ("Reshape", "InstanceNormalization", "Reshape"):
        maker = graph.makers.get(varying[0], -1) if varying else -1
        if (
            maker < 0
            or graph.nodes[maker].op_type != operator
            or graph.sole_user(maker) != found[0]
        ):
            return []
        found, varying = [maker, *found], [graph.nodes[maker].input[0]]
    return found[:-1]


def _activation(graph: Graph, index: int, constants: set[str]) -> list[int]:
    """The nodes that end here, if they multiply a value by a gate of itself, as GELU does."""
    if graph.nodes[index].op_type != "Mul":
        return []
    forked = False
    for members, frontier in _segments(graph, index, constants, _GATES | _ARITHMETIC):
        stored = {name for each in members for name in graph.needs[each] if name in graph.stored}
        if any(graph.size(name) > 1 for name in stored):
            break
        gated = any(graph.nodes[each].op_type in _GATES for each in members)
        forked |= len(frontier) > 1 or len(set(graph.needs[index]) - constants) > 1
        if gated and forked and len(frontier) == 1:
            return members
    return []


def _centres(graph: Graph, index: int) -> bool:
    makers = (graph.nodes[graph.makers[n]] for n in graph.needs[index] if n in graph.makers)
    return graph.nodes[index].op_type == "Sub" and any(m.op_type == "ReduceMean" for m in makers)
