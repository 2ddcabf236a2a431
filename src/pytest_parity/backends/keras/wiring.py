"""Which layer of a Keras model feeds which, and what its author called each."""

from __future__ import annotations

import re
from typing import Any, Iterable

from ...core.modules import join
from ...core.trees import leaves
from ..dataflow import Flow
from ..flow_values import sources
from .releases import held, is_a, is_layer, library_of


class KerasFlow(Flow):
    method = "call"

    def __init__(self, layers: dict[str, Any]) -> None:
        paths = {id(layer): path for path, layer in layers.items() if _has_own_variables(layer)}
        super().__init__(paths)

    def weighted(self, layer: Any) -> list[str] | None:
        if not is_layer(layer):
            return None
        return self.paths_among(layer._flatten_layers())

    def built_in(self, layer: Any, inputs: frozenset[str]) -> Any:
        if type(layer).call is library_of(layer).Sequential.call:
            return self.in_turn(layer.layers, inputs)
        if is_a(layer, "RNN"):
            return self.apply(layer.cell, [inputs])
        if is_a(layer, "Bidirectional"):
            both = layer.forward_layer, layer.backward_layer
            return sources(self.apply(direction, [inputs]) for direction in both)
        if is_a(layer, "Wrapper") and type(layer).__module__.startswith(("keras", "tf_keras")):
            return self.apply(layer.layer, [inputs])
        if hasattr(layer, "_nodes_by_depth"):
            return self._through_graph(layer, inputs)
        return None

    def _through_graph(self, model: Any, inputs: frozenset[str]) -> frozenset[str]:
        """A functional model keeps its own graph, with the deepest nodes nearest to its inputs."""
        # By a tensor's id, the weighted layers that it came from.
        sources_of = {id(tensor): inputs for tensor in model.inputs}
        for depth in sorted(model._nodes_by_depth, reverse=True):
            for node in model._nodes_by_depth[depth]:
                if node.is_input:
                    continue
                given = [sources_of.get(id(tensor), inputs) for tensor in _flat(node.input_tensors)]
                operation = node.layer if hasattr(node, "layer") else node.operation
                output = sources([self.apply(operation, given)])
                for tensor in _flat(node.outputs):
                    sources_of[id(tensor)] = output
        return sources(sources_of.get(id(tensor)) for tensor in model.outputs)


def _has_own_variables(layer: Any) -> bool:
    learnt, state = held(layer)
    return bool(learnt or state)


def _flat(tensors: Any) -> list[Any]:
    return list(leaves(tensors).values())


def aliases(layers: dict[str, Any]) -> dict[str, str]:
    """Each path with automatic names (dense_17) replaced by the attribute that holds the layer."""
    alias_of = {"": ""}
    for path, layer in layers.items():
        if not path:
            continue
        parent = _parent_path(path, layer)
        name = _attribute(layers.get(parent), layer) if _is_unnamed(layer) else layer.name
        alias_of[path] = join(alias_of.get(parent, ""), name)
    return alias_of


def _parent_path(path: str, layer: Any) -> str:
    """The name is cut off by its length first, so that a dot within it is no separator."""
    without_name = path[: -len(layer.name)]
    return without_name.rpartition(".")[0]


def _is_unnamed(layer: Any) -> bool:
    """Keras then names it after its class, in snake case and perhaps with a number."""
    stem = re.sub(r"_\d+$", "", layer.name)
    return stem.replace("_", "") == type(layer).__name__.replace("_", "").lower()


def _attribute(parent: Any, layer: Any) -> str:
    """Where its author put it in its parent. Empty if only Keras's own lists hold it."""
    for name, value in getattr(parent, "__dict__", {}).items():
        if _is_bookkeeping(name):
            continue
        if value is layer:
            return str(name)
        if not name.startswith("_"):
            for key, item in _items_of(value):
                if item is layer:
                    return f"{name}.{key}"
    return ""


def _is_bookkeeping(attribute: str) -> bool:
    """Where Keras itself lists layers. Keras 2 does so in `_self_tracked_trackables`."""
    return attribute in ("_layers", "_operations") or "_self_" in attribute


def _items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(container, (list, tuple)):
        return enumerate(container)
    return container.items() if isinstance(container, dict) else ()
