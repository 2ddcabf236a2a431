"""What tf.function, a SavedModel or quantising does to the layers of a Keras model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import keras

from ...core.modules import Layer
from . import structure
from .tensors import LAYER


def layers(model: Any) -> list[Layer]:
    objects = dict(structure.sublayers(model))
    found = []
    for layer in structure.layers(model):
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
