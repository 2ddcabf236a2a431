"""KerasHub's parts, and the layouts of Keras's weights."""

import importlib

from benchmarks.independent.wild.gemma import keras_hub


def keras_hub_module(name):
    """A module under `keras_hub.src.models`, for a part of a model that is not exported alone."""
    keras_hub()
    return importlib.import_module(f"keras_hub.src.models.{name}")


def kernel_to_torch(kernel):
    """Keras has the output channels last, and torch has them first."""
    if kernel.ndim == 4:
        return kernel.transpose(3, 2, 0, 1)
    return kernel.T


def kernel_to_keras(kernel):
    if kernel.ndim == 4:
        return kernel.transpose(2, 3, 1, 0)
    return kernel.T
