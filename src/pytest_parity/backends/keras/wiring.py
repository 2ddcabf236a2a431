"""Which layer of a Keras model feeds which, and what its author called each."""

from __future__ import annotations

import re
from typing import Any

from ...core.modules import join
from ...core.trees import leaves
from ..dataflow import Flow
from ..flow_values import sources
from .releases import held, is_a, is_layer, library_of


class Wiring(Flow):
    method = "call"

    def __init__(self, layers: dict[str, Any]) -> None:
        super().__init__({id(layer): path for path, layer in layers.items() if any(held(layer))})

    def weighted(self, layer: Any) -> list[str] | None:
        if not is_layer(layer):
            return None
        return [self.paths[id(each)] for each in layer._flatten_layers() if id(each) in self.paths]

    def built_in(self, layer: Any, inputs: frozenset[str]) -> Any:
        if type(layer).call is library_of(layer).Sequential.call:
            for child in layer.layers:
                inputs = sources([self.apply(child, [inputs])])
            return inputs
        if is_a(layer, "RNN"):
            return self.apply(layer.cell, [inputs])
        if is_a(layer, "Bidirectional"):
            both = layer.forward_layer, layer.backward_layer
            return sources(self.apply(direction, [inputs]) for direction in both)
        if is_a(layer, "Wrapper") and type(layer).__module__.startswith(("keras", "tf_keras")):
            return self.apply(layer.layer, [inputs])
        if not hasattr(layer, "_nodes_by_depth"):
            return None
        made = {id(tensor): inputs for tensor in layer.inputs}  # a functional model's own graph
        for _, nodes in sorted(layer._nodes_by_depth.items(), reverse=True):
            for node in nodes:
                if not node.is_input:
                    given = [made.get(id(each), inputs) for each in _flat(node.input_tensors)]
                    operation = node.layer if hasattr(node, "layer") else node.operation
                    output = sources([self.apply(operation, given)])
                    made.update((id(tensor), output) for tensor in _flat(node.outputs))
        return sources(made.get(id(tensor)) for tensor in layer.outputs)


def _flat(tensors: Any) -> list[Any]:
    return list(leaves(tensors).values())


def aliases(layers: dict[str, Any]) -> dict[str, str]:
    """Each path with automatic names (dense_17) replaced by the attribute that holds the layer."""
    found = {"": ""}
    for path, layer in layers.items():
        if path:
            parent = path[: -len(layer.name)].rpartition(".")[0]
            automatic = re.sub(r"_\d+$", "", layer.name).replace("_", "") == _class_name(layer)
            own = _attribute(layers.get(parent), layer) if automatic else layer.name
            found[path] = join(found.get(parent, ""), own)
    return found


def _class_name(layer: Any) -> str:
    return type(layer).__name__.replace("_", "").lower()


def _attribute(parent: Any, layer: Any) -> str:
    for name, value in getattr(parent, "__dict__", {}).items():
        if name in ("_layers", "_operations", "_self_tracked_trackables") or "_self_" in name:
            continue
        if value is layer:
            return str(name)
        items = value.items() if isinstance(value, dict) else ()
        for key, item in enumerate(value) if isinstance(value, (list, tuple)) else items:
            if item is layer and not name.startswith("_"):
                return f"{name}.{key}"
    return ""
