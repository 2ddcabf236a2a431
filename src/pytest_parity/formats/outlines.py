"""What a graph computes, apart from its values and from the names of the steps between."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple


class StoredInput(NamedTuple):
    """An input of a node that is a weight or a constant."""

    name: str


class GraphNode(NamedTuple):
    label: str  # for a report, such as "Add at y"
    operation: Hashable  # its operator, with the attributes that set it up
    inputs: tuple[int | StoredInput, ...]  # a number is the index of an earlier node


def unlike_nodes(
    outlines: tuple[Sequence[GraphNode], Sequence[GraphNode]], weights: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Of each graph, the first nodes with no equal in the other. `weights` pairs their names."""
    numbers: dict[Hashable, int] = {}
    left_nodes, right_nodes = outlines
    # Each weight goes by its name on the left.
    left = _numbered(left_nodes, {name: name for name in weights}, numbers)
    right = _numbered(right_nodes, {other: name for name, other in weights.items()}, numbers)
    return _first_lone(left_nodes, left, right), _first_lone(right_nodes, right, left)


def _numbered(
    nodes: Sequence[GraphNode], weights: Mapping[str, str], numbers: dict[Hashable, int]
) -> list[int]:
    """Two nodes get one number if they do the same to the same. Constants are compared by value."""
    numbered: list[int] = []

    def identity(source: int | StoredInput) -> Hashable:
        return numbered[source] if isinstance(source, int) else weights.get(source.name)

    for node in nodes:
        computation = node.operation, *map(identity, node.inputs)
        numbered.append(numbers.setdefault(computation, len(numbers)))
    return numbered


def _first_lone(nodes: Sequence[GraphNode], numbered: list[int], other: list[int]) -> list[str]:
    """Every node after a lone one is lone too, and says nothing more."""
    lone = Counter(numbered) - Counter(other)

    def is_lone(source: int | StoredInput) -> bool:
        return isinstance(source, int) and numbered[source] in lone

    lone_nodes = [node for index, node in enumerate(nodes) if is_lone(index)]
    return [node.label for node in lone_nodes if not any(map(is_lone, node.inputs))]
