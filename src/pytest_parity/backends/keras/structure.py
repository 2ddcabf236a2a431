"""The layers and weights of a Keras model."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, Iterator

from ...core.modules import Layer, Weight, join
from ...core.tensors import Tensor, kind_of
from ..introspection import commonest, settings_of, source_of
from .releases import children, held, is_a, is_layer, library_of, name_of
from .tensors import dtype_of, export, ops, tensorflow
from .wiring import KerasFlow, aliases

_KINDS = {
    "dense": "Dense",
    "depthwise": "DepthwiseConv1D DepthwiseConv2D",
    "conv-transpose": "Conv1DTranspose Conv2DTranspose Conv3DTranspose",
    "conv": "Conv1D Conv2D Conv3D",
    "embedding": "Embedding",
    "batch-norm": "BatchNormalization",
    "norm": "LayerNormalization GroupNormalization RMSNormalization",
    "lstm": "LSTM LSTMCell",
    "gru": "GRU GRUCell",
    "rnn": "SimpleRNN SimpleRNNCell",
}


@lru_cache(maxsize=None)
def _bookkeeping(library: Any) -> frozenset[str]:
    return frozenset(vars(library.layers.Layer(name="blank")))


def is_model(value: Any) -> bool:
    tf = tensorflow()
    return is_layer(value) or bool(tf and isinstance(value, tf.Module))


def sublayers(model: Any) -> Iterator[tuple[str, Any]]:
    """Every layer once, under the dotted names of the layers that hold it."""
    seen = {id(model)}

    def walk(path: str, layer: Any) -> Iterator[tuple[str, Any]]:
        yield path, layer
        taken: set[str] = set()
        for child in children(layer):
            if id(child) not in seen and not is_a(child, "InputLayer"):
                seen.add(id(child))
                yield from walk(join(path, _unique(child.name, taken)), child)

    return walk("", model)


def _unique(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def own_variables(layer: Any) -> dict[str, Any]:
    if is_layer(layer):
        learnt, state = held(layer)
        named = [(name_of(variable), variable) for variable in (*learnt, *state)]
    else:  # a bare tf.Module is one layer
        named = [(variable.name.partition(":")[0], variable) for variable in layer.variables]
    taken: set[str] = set()
    return {_unique(name, taken): variable for name, variable in named}


def variables(model: Any) -> dict[str, Any]:
    return {
        join(path, role): variable
        for path, layer in sublayers(model)
        for role, variable in own_variables(layer).items()
    }


def precision(model: Any) -> str | None:
    """Under a mixed policy, layers compute in fewer bits than their variables have."""
    sizes = []
    for _, layer in sublayers(model):
        for variable in own_variables(layer).values():
            dtype = getattr(layer, "compute_dtype", None) or dtype_of(variable)
            if kind_of(dtype) == "float":
                sizes.append((dtype, math.prod(variable.shape)))
    return commonest(sizes)


def layers(model: Any) -> list[Layer]:
    by_path = dict(sublayers(model))
    fed_by, alias_of = KerasFlow(by_path).run(model), aliases(by_path)
    first_names: dict[int, str] = {}
    root, *inner = [
        Layer(
            path=path,
            type=type(layer).__name__,
            kind=_kind(layer),
            weights=tuple(_weights(path, layer, first_names)),
            settings={**layer_settings(layer), **_opacity(layer)},
            source=source_of(getattr(type(layer), "call", None)),
            fed_by=fed_by.get(path),
            alias=alias_of[path],
        )
        for path, layer in by_path.items()
    ]
    settings = {**root.settings, "unobserved": "when compiled by tf.function"}
    if any(getattr(layer, "quantization_mode", None) for layer in by_path.values()):
        settings["quantised"] = True
    return [replace(root, settings=settings), *inner]


def _kind(layer: Any) -> str:
    return next((kind for kind, names in _KINDS.items() if is_a(layer, *names.split())), "other")


def _opacity(layer: Any) -> dict[str, str]:
    """The setting that says why nothing inside it can be seen, if that is so."""
    if not is_layer(layer):
        return {"opaque": "a tf.Module that is not a Keras layer counts as one layer"}
    if is_a(layer, "TFSMLayer"):
        return {"opaque": "a SavedModel function runs as one graph"}
    return {}


def layer_settings(layer: Any) -> dict[str, Any]:
    usual = _bookkeeping(library_of(layer))
    attributes = {name: value for name, value in vars(layer).items() if name not in usual}
    for name in ("activation", "recurrent_activation"):
        attributes[name] = getattr(attributes.get(name), "__name__", None)
    return settings_of(attributes)


def _weights(path: str, layer: Any, first_names: dict[int, str]) -> Iterator[Weight]:
    _, state_variables = held(layer)
    state = set(map(id, state_variables))
    for role, variable in own_variables(layer).items():
        name = join(path, role)
        first = first_names.setdefault(id(variable), name)
        yield Weight(
            name=name,
            role=role,
            shape=tuple(variable.shape),
            dtype=dtype_of(variable),
            buffer=id(variable) in state,
            trainable=bool(variable.trainable),
            tied_to=None if first == name else first,
        )


def read(model: Any, name: str) -> Tensor:
    return export(variables(model)[name])


def write(model: Any, name: str, tensor: Tensor) -> None:
    variable = variables(model)[name]
    variable.assign(ops().cast(tensor.values(), dtype_of(variable)))
