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
        super().__init__({id(layer): path for path, layer in layers.items() if any(held(layer))})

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
        made = {id(tensor): inputs for tensor in model.inputs}
        for depth in sorted(model._nodes_by_depth, reverse=True):
            for node in model._nodes_by_depth[depth]:
                if node.is_input:
                    continue
                given = [made.get(id(tensor), inputs) for tensor in _flat(node.input_tensors)]
                operation = node.layer if hasattr(node, "layer") else node.operation
                output = sources([self.apply(operation, given)])
                for tensor in _flat(node.outputs):
                    made[id(tensor)] = output
        return sources(made.get(id(tensor)) for tensor in model.outputs)


def _flat(tensors: Any) -> list[Any]:
    return list(leaves(tensors).values())


def aliases(layers: dict[str, Any]) -> dict[str, str]:
    """Each path with automatic names (dense_17) replaced by the attribute that holds the layer."""
    by_path = {"": ""}
    for path, layer in layers.items():
        if not path:
            continue
        parent = path[: -len(layer.name)].rpartition(".")[0]
        name = _attribute(layers.get(parent), layer) if _is_unnamed(layer) else layer.name
        by_path[path] = join(by_path.get(parent, ""), name)
    return by_path


def _is_unnamed(layer: Any) -> bool:
    """Keras then names it after its class, in snake case and perhaps with a number."""
    stem = re.sub(r"_\d+$", "", layer.name)
    return stem.replace("_", "") == type(layer).__name__.replace("_", "").lower()


def _attribute(parent: Any, layer: Any) -> str:
    """Where its author put it in its parent. Empty if only Keras's own lists hold it."""
    for name, value in getattr(parent, "__dict__", {}).items():
        if name in ("_layers", "_operations") or "_self_" in name:
            continue
        if value is layer:
            return str(name)
        if not name.startswith("_"):
            for key, item in _items_of(value):
                if item is layer:
                    return f"{name}.{key}"
    return ""


def _items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(container, (list, tuple)):
        return enumerate(container)
    return container.items() if isinstance(container, dict) else ()
