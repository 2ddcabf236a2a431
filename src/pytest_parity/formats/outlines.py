"""What a graph computes, apart from its values and from the names of the steps between."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple


class Stored(NamedTuple):
    """An input of a node that is a weight or a constant."""

    name: str


class Node(NamedTuple):
    label: str  # for a report, such as "Add at y"
    operation: Hashable  # its operator, with the attributes that set it up
    inputs: tuple[int | Stored, ...]  # a number is the index of an earlier node


def unlike_nodes(
    outlines: tuple[Sequence[Node], Sequence[Node]], weights: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Of each graph, the first nodes with no equal in the other. `weights` pairs their names."""
    numbers: dict[Hashable, int] = {}
    names = {left: left for left in weights}, {right: left for left, right in weights.items()}
    left, right = (list(_numbered(*each, numbers)) for each in zip(outlines, names))
    return _first_lone(outlines[0], left, right), _first_lone(outlines[1], right, left)


def _numbered(
    nodes: Sequence[Node], weights: Mapping[str, str], numbers: dict[Hashable, int]
) -> Iterator[int]:
    """Two nodes get one number if they do the same to the same. Constants are compared by value."""
    own: list[int] = []
    for node in nodes:
        inputs = (
            own[each] if isinstance(each, int) else weights.get(each.name) for each in node.inputs
        )
        own.append(numbers.setdefault((node.operation, *inputs), len(numbers)))
        yield own[-1]


def _first_lone(nodes: Sequence[Node], own: list[int], other: list[int]) -> list[str]:
    """Every node after a lone one is lone too, and says nothing more."""
    lone = Counter(own) - Counter(other)
    return [
        node.label
        for node, number in zip(nodes, own)
        if number in lone
        if not any(isinstance(each, int) and own[each] in lone for each in node.inputs)
    ]
