"""What tf.function, a SavedModel or quantising does to the layers of a Keras model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import keras

from ..protocol import Layer
from . import structure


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
    if not isinstance(layer, keras.Layer):
        return "a tf.Module that is not a Keras layer counts as one layer"
    if isinstance(layer, keras.layers.TFSMLayer):
        return "a SavedModel function runs as one graph"
    return None
