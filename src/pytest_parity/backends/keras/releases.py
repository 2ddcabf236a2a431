"""Keras 3, and Keras 2 as TensorFlow up to 2.15 and tf-keras have it, behind the same names."""

from __future__ import annotations

import sys
from typing import Any

import keras

# Otherwise `keras` itself is Keras 2.
IS_KERAS_3 = hasattr(keras, "Layer")


def _libraries() -> list[Any]:
    return [keras, *filter(None, [sys.modules.get("tf_keras")])]


def library_of(layer: Any) -> Any:
    return next((each for each in _libraries() if isinstance(layer, each.layers.Layer)), keras)


def is_a(layer: Any, *names: str) -> bool:
    """Whether it is one of the stock layers with these names, in its own release."""
    layers = library_of(layer).layers
    return any(isinstance(layer, getattr(layers, name, ())) for name in names)


def is_layer(value: Any) -> bool:
    return is_a(value, "Layer")


def children(layer: Any) -> list[Any]:
    if not is_layer(layer):
        return []
    is_old = hasattr(layer, "_trainable_weights")
    return list(layer._flatten_layers(False, False) if is_old else layer._layers)


def held(layer: Any) -> tuple[list[Any], list[Any]]:
    """A layer's own variables: those that are learnt, and its state."""
    noun = "weights" if hasattr(layer, "_trainable_weights") else "variables"
    learnt, state = (list(getattr(layer, f"_{no}trainable_{noun}", ())) for no in ("", "non_"))
    return learnt, state


def name_of(variable: Any) -> str:
    """Keras 2 puts the scopes in which a variable was built before its name."""
    return str(variable.name).partition(":")[0].rpartition("/")[2]
