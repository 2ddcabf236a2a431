"""Which layer of a Keras model feeds which, and what its author called each."""

from __future__ import annotations

import re
from typing import Any

import keras

from ...core.modules import join
from ..dataflow import Flow
from ..flow_values import sources
from .tensors import LAYER


class Wiring(Flow):
    method = "call"

    def __init__(self, layers: dict[str, Any]) -> None:
        super().__init__({id(layer): path for path, layer in layers.items() if _has_weights(layer)})

    def weighted(self, layer: Any) -> list[str] | None:
        if not isinstance(layer, LAYER):
            return None
        return [self.paths[id(each)] for each in layer._flatten_layers() if id(each) in self.paths]

    def built_in(self, layer: Any, inputs: frozenset[str]) -> Any:
        if type(layer).call is keras.Sequential.call:
            for child in layer.layers:
                inputs = sources([self.apply(child, [inputs])])
            return inputs
        if isinstance(layer, keras.layers.RNN):
            return self.apply(layer.cell, [inputs])
        if isinstance(layer, keras.layers.Bidirectional):
            both = layer.forward_layer, layer.backward_layer
            return sources(self.apply(direction, [inputs]) for direction in both)
        if isinstance(layer, keras.layers.Wrapper) and type(layer).__module__.startswith("keras"):
            return self.apply(layer.layer, [inputs])
        if not hasattr(layer, "_nodes_by_depth"):
            return None
        made = {id(tensor): inputs for tensor in layer.inputs}  # a functional model's own graph
        for _, nodes in sorted(layer._nodes_by_depth.items(), reverse=True):
            for node in nodes:
                if not node.is_input:
                    given = [made.get(id(tensor), inputs) for tensor in node.input_tensors]
                    output = sources([self.apply(node.operation, given)])
                    made.update((id(tensor), output) for tensor in node.outputs)
        return sources(made.get(id(tensor)) for tensor in layer.outputs)


def _has_weights(layer: Any) -> bool:
    groups = ("_trainable_variables", "_non_trainable_variables")
    return any(getattr(layer, group, None) for group in groups)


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
