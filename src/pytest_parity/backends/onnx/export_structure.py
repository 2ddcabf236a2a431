"""The layers and weights of several graphs as one model's. Each name starts with its graph's.

Every graph has its own copy of a weight. Copies that are equal are tied: they are compared once,
and written together. One that is not equal is a weight of its own, which must be accounted for.
"""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Hashable, NamedTuple

from ...core.modules import ONLY_WHEN_CACHED, Layer, Weight
from ...core.tensors import Tensor
from . import structure
from .export import OnnxExport
from .model import OnnxModel
from .quantised import grid_of


class _Copy(NamedTuple):
    part: OnnxModel
    name: str  # within that graph


class _Joined:
    def __init__(self, export: OnnxExport) -> None:
        self.graphs = [part.graph for part in export.parts]
        self.copies: dict[str, list[_Copy]] = {}  # by any name of a weight, with its first first
        self._earlier: dict[Hashable, str] = {}  # the first name of each value in the graphs so far
        settings, layers = {}, []
        for part in export.parts:
            whole, *inner = structure.layers(part)
            settings.update(whole.settings)
            is_for_steps = part not in (export.encoder, export.decoder.prompt)
            layers += self._renamed(part, inner, {ONLY_WHEN_CACHED: True} if is_for_steps else {})
        kind = " + ".join(part.label for part in export.parts)
        self.layers = [Layer("", kind, "other", settings=settings), *layers]

    def _renamed(self, part: OnnxModel, layers: list[Layer], marks: dict[str, bool]) -> list[Layer]:
        new: dict[Hashable, str] = {}
        renamed = []
        for layer in layers:
            weights = tuple(self._joined(part, weight, new) for weight in layer.weights)
            renamed.append(replace(layer, weights=weights, settings={**layer.settings, **marks}))
        self._earlier.update(new)
        return renamed

    def _joined(self, part: OnnxModel, weight: Weight, new: dict[Hashable, str]) -> Weight:
        name, first = part.prefix + weight.name, part.prefix + weight.first_name
        if first not in self.copies:
            content = _content(part, weight.first_name)
            if content in self._earlier:
                self.copies[first] = self.copies[self._earlier[content]]
            else:
                self.copies[first] = []
                new.setdefault(content, first)
            self.copies[first].append(_Copy(part, weight.first_name))
        self.copies[name] = self.copies[first]
        original = self.copies[first][0]
        tied_to = original.part.prefix + original.name
        role = name if weight.role == weight.name else weight.role
        return replace(weight, name=name, role=role, tied_to=None if tied_to == name else tied_to)


def _content(part: OnnxModel, name: str) -> Hashable:
    graph = part.graph
    if name not in graph.stored:  # it lies in the body of a node, and cannot be written
        return part.label, name
    grid = grid_of(graph, name)
    names = [name, grid.scale, grid.zero] if grid else [name]
    return tuple(graph.digest(stored) for stored in names if stored)


_JOINED: weakref.WeakKeyDictionary[OnnxExport, _Joined] = weakref.WeakKeyDictionary()


def _of(export: OnnxExport) -> _Joined:
    """It is worked out again if a part has been given another graph."""
    graphs = [part.graph for part in export.parts]
    if export not in _JOINED or _JOINED[export].graphs != graphs:
        _JOINED[export] = _Joined(export)
    return _JOINED[export]


def layers(export: OnnxExport) -> list[Layer]:
    return list(_of(export).layers)


def read(export: OnnxExport, name: str) -> Tensor:
    return structure.read(*_of(export).copies[name][0])


def write(export: OnnxExport, name: str, tensor: Tensor) -> None:
    for copy in _of(export).copies[name]:
        structure.write(copy.part, copy.name, tensor)
