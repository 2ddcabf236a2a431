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
from .wiring import Wiring, aliases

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
    taken: set[str] = set()
    if is_layer(layer):
        return {_unique(name_of(each), taken): each for group in held(layer) for each in group}
    own = layer.variables  # a bare tf.Module is one layer
    return {_unique(variable.name.partition(":")[0], taken): variable for variable in own}


def variables(model: Any) -> dict[str, Any]:
    return {
        join(path, role): variable
        for path, layer in sublayers(model)
        for role, variable in own_variables(layer).items()
    }


def precision(model: Any) -> str | None:
    """Under a mixed policy, layers compute in fewer bits than their variables have."""
    sizes = [
        (getattr(layer, "compute_dtype", None) or dtype_of(variable), math.prod(variable.shape))
        for _, layer in sublayers(model)
        for variable in own_variables(layer).values()
    ]
    return commonest(size for size in sizes if kind_of(size[0]) == "float")


def _plain_layers(model: Any) -> list[Layer]:
    first_names: dict[int, str] = {}
    found = dict(sublayers(model))
    fed_by, chosen = Wiring(found).run(model), aliases(found)
    return [
        Layer(
            path=path,
            type=type(layer).__name__,
            kind=next(
                (kind for kind, names in _KINDS.items() if is_a(layer, *names.split())), "other"
            ),
            weights=tuple(_weights(path, layer, first_names)),
            settings=_settings(layer),
            source=source_of(getattr(type(layer), "call", None)),
            fed_by=fed_by.get(path),
            alias=chosen[path],
        )
        for path, layer in found.items()
    ]


def _settings(layer: Any) -> dict[str, Any]:
    usual = _bookkeeping(library_of(layer))
    attributes = {k: v for k, v in vars(layer).items() if k not in usual}
    for name in ("activation", "recurrent_activation"):
        attributes[name] = getattr(attributes.get(name), "__name__", None)
    return settings_of(attributes)


def _weights(path: str, layer: Any, first_names: dict[int, str]) -> Iterator[Weight]:
    state = {id(variable) for variable in held(layer)[1]}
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


def layers(model: Any) -> list[Layer]:
    """With what tf.function, a SavedModel or quantising does to them."""
    objects = dict(sublayers(model))
    found = []
    for layer in _plain_layers(model):
        why = _why_opaque(objects[layer.path])
        found.append(replace(layer, settings={**layer.settings, "opaque": why}) if why else layer)
    settings = {**found[0].settings, "unobserved": "when compiled by tf.function"}
    if any(getattr(each, "quantization_mode", None) for each in objects.values()):
        settings["quantised"] = True
    return [replace(found[0], settings=settings), *found[1:]]


def _why_opaque(layer: Any) -> str | None:
    if not is_layer(layer):
        return "a tf.Module that is not a Keras layer counts as one layer"
    if is_a(layer, "TFSMLayer"):
        return "a SavedModel function runs as one graph"
    return None
