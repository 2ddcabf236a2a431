"""The layers and weights of a Keras model."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Iterator

import keras
from keras import layers as kl

from ...core.modules import Layer, Weight, join
from ...core.tensors import Tensor, kind_of
from ..introspection import commonest, settings_of, source_of
from .tensors import LAYER, dtype_of, export, ops, tensorflow
from .wiring import Wiring, aliases

_NEWER_NORMS = [getattr(kl, name, ()) for name in ("GroupNormalization", "RMSNormalization")]
_KINDS = (
    (kl.Dense, "dense"),
    ((kl.Conv1D, kl.Conv2D, kl.Conv3D), "conv"),
    ((kl.DepthwiseConv1D, kl.DepthwiseConv2D), "depthwise"),
    ((kl.Conv1DTranspose, kl.Conv2DTranspose, kl.Conv3DTranspose), "conv-transpose"),
    (kl.Embedding, "embedding"),
    (kl.BatchNormalization, "batch-norm"),
    ((kl.LayerNormalization, *_NEWER_NORMS), "norm"),
    ((kl.LSTM, kl.LSTMCell), "lstm"),
    ((kl.GRU, kl.GRUCell), "gru"),
    ((kl.SimpleRNN, kl.SimpleRNNCell), "rnn"),
)
_BOOKKEEPING = frozenset(vars(kl.Layer(name="blank")))


def is_model(value: Any) -> bool:
    tf = tensorflow()
    return isinstance(value, (kl.Layer, tf.Module) if tf else kl.Layer)


def sublayers(model: Any) -> Iterator[tuple[str, Any]]:
    """Every layer once, under the dotted names of the layers that hold it."""
    seen = {id(model)}

    def walk(path: str, layer: Any) -> Iterator[tuple[str, Any]]:
        yield path, layer
        taken: set[str] = set()
        for child in getattr(layer, "_layers", ()):
            if id(child) not in seen and not isinstance(child, kl.InputLayer):
                seen.add(id(child))
                yield from walk(join(path, _unique(child.name, taken)), child)

    return walk("", model)


def _unique(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def own_variables(layer: Any) -> dict[str, Any]:
    if isinstance(layer, LAYER):
        own = [*layer._trainable_variables, *layer._non_trainable_variables]
    else:  # a bare tf.Module is one layer
        own = layer.variables
    taken: set[str] = set()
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
            kind=next((kind for types, kind in _KINDS if isinstance(layer, types)), "other"),
            weights=tuple(_weights(path, layer, first_names)),
            settings=_settings(layer),
            source=source_of(getattr(type(layer), "call", None)),
            fed_by=fed_by.get(path),
            alias=chosen[path],
        )
        for path, layer in found.items()
    ]


def _settings(layer: Any) -> dict[str, Any]:
    attributes = {k: v for k, v in vars(layer).items() if k not in _BOOKKEEPING}
    for name in ("activation", "recurrent_activation"):
        attributes[name] = getattr(attributes.get(name), "__name__", None)
    return settings_of(attributes)


def _weights(path: str, layer: Any, first_names: dict[int, str]) -> Iterator[Weight]:
    state = {id(variable) for variable in getattr(layer, "_non_trainable_variables", ())}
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
    if not LAYER and isinstance(layer, keras.layers.Layer):
        return "a Keras 2 model counts as one layer; Keras 3 is seen inside"
    if not isinstance(layer, LAYER):
        return "a tf.Module that is not a Keras layer counts as one layer"
    if isinstance(layer, keras.layers.TFSMLayer):
        return "a SavedModel function runs as one graph"
    return None
