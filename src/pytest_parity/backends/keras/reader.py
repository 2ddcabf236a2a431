"""Reads a Keras model in a converter, into which this function is copied."""

from __future__ import annotations

from typing import Any


def read_own(path: str, unpickle: bool) -> dict[str, Any]:
    import keras

    found, seen = {}, set()

    def walk(layer: Any, prefix: str) -> None:
        seen.add(id(layer))
        for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
            found[prefix + variable.name] = variable.numpy
        for child in (each for each in layer._layers if id(each) not in seen):
            walk(child, f"{prefix}{child.name}.")

    walk(keras.saving.load_model(path, compile=False, safe_mode=not unpickle), "")
    return found
