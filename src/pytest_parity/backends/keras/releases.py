"""Keras 3, and Keras 2 as TensorFlow up to 2.15 and tf-keras have it, behind the same names."""

from __future__ import annotations

import sys
from typing import Any

import keras

# Otherwise `keras` itself is Keras 2.
IS_KERAS_3 = hasattr(keras, "Layer")


def _libraries() -> list[Any]:
    legacy = sys.modules.get("tf_keras")
    return [keras, legacy] if legacy else [keras]


def library_of(layer: Any) -> Any:
    return next(
        (library for library in _libraries() if isinstance(layer, library.layers.Layer)), keras
    )


def is_a(layer: Any, *names: str) -> bool:
    """Whether it is one of the stock layers with these names, in its own release."""
    layers = library_of(layer).layers
    return any(isinstance(layer, getattr(layers, name, ())) for name in names)


def is_layer(value: Any) -> bool:
    return is_a(value, "Layer")


def children(layer: Any) -> list[Any]:
    if not is_layer(layer):
        return []
    if _is_of_keras_2(layer):
        return list(layer._flatten_layers(False, False))  # neither itself nor those further down
    return list(layer._layers)


def held(layer: Any) -> tuple[list[Any], list[Any]]:
    """A layer's own variables: those that are learnt, and its state."""
    noun = "weights" if _is_of_keras_2(layer) else "variables"
    learnt = getattr(layer, f"_trainable_{noun}", ())
    state = getattr(layer, f"_non_trainable_{noun}", ())
    return list(learnt), list(state)


def built_for(model: Any) -> Any:
    """The shape of the first input that it was called with, if it remembers one."""
    if not _is_of_keras_2(model):
        shapes = getattr(model, "_build_shapes_dict", None) or {}
        return next(iter(shapes.values()), None)
    shape: Any = getattr(model, "_build_input_shape", None)
    return shape.as_list() if getattr(shape, "rank", None) else shape


def _is_of_keras_2(layer: Any) -> bool:
    return hasattr(layer, "_trainable_weights")


def name_of(variable: Any) -> str:
    """Keras 2 puts the scopes in which a variable was built before its name."""
    return str(variable.name).partition(":")[0].rpartition("/")[2]
