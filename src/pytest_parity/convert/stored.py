"""A checkpoint or a state dict as the source of a transfer, with the layers that its names show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

from .. import backends
from ..backends.layout import units_of
from ..backends.protocol import Backend, Capability, Model
from ..core.modules import Layer, Weight
from ..core.names import layer_of, same_names, words
from ..core.tensors import Tensor
from ..formats.checkpoint import Checkpoint
from ..weights.live import Live, bookkeeping_names, open_weights, tensor_of

_TABLES = {"emb", "embed", "embedding", "embeddings", "wte", "wpe", "tok", "token", "tokens"}
_STATISTICS = ("running_", "moving_", "num_batches")


@dataclass
class _StoredModel:
    """As much of a `Model` as a map of weights asks for."""

    checkpoint: Checkpoint
    backend: Backend
    guessed_layers: list[Layer]
    can = Capability.WEIGHTS
    native = None

    def layers(self) -> list[Layer]:
        return self.guessed_layers

    def read(self, name: str) -> Tensor:
        return tensor_of(self.checkpoint.entries[name])


@contextmanager
def stored_source(source: Any, target: Live) -> Iterator[Live]:
    with open_weights(source, "source", None, ()) as checkpoint:
        layers = [Layer("", "", "other"), *_layers(checkpoint, target)]

        def claimed(backend: Backend) -> int:
            return sum(unit.kind != "other" for unit in units_of(backend, layers))

        # The framework is the one whose layout knows most of the weights' names.
        backend = max([target.model.backend, *backends.declared().values()], key=claimed)
        yield Live(cast(Model, _StoredModel(checkpoint, backend, layers)), "source")


def _layers(checkpoint: Checkpoint, target: Live) -> Iterator[Layer]:
    """A layer that has a namesake in the target is taken to be of its kind."""
    shapes = {name: entry.shape for name, entry in checkpoint.entries.items()}
    namesakes = same_names(shapes, {name: w.shape for name, w in target.weights.items()})
    target_layers = {weight.name: layer for layer in target.layers for weight in layer.weights}
    for path, weights in _weights_by_layer(checkpoint, target, namesakes).items():
        known = [target_layers[namesakes[w.name]] for w in weights if w.name in namesakes]
        layer = known[0] if known else Layer(path, "", _kind(path, weights))
        # A file's order may be the alphabet's, so it must not count as the order of a run.
        yield replace(layer, path=path, weights=tuple(weights), fed_by=(), alias=None)


def _weights_by_layer(
    checkpoint: Checkpoint, target: Live, namesakes: dict[str, str]
) -> dict[str, list[Weight]]:
    bookkeeping = bookkeeping_names()
    by_layer = defaultdict(list)
    for name, entry in checkpoint.entries.items():
        path = layer_of(name)
        if path == name:
            path, role = "", name
        else:
            role = name[len(path) + 1 :]
        # A file does not say which of its tensors are buffers.
        if name in namesakes:
            is_a_buffer = target.weights[namesakes[name]].buffer
        else:
            is_counted = role in bookkeeping or "float" not in entry.dtype
            is_a_buffer = is_counted or role.startswith(_STATISTICS)
        by_layer[path].append(Weight(name, role, entry.shape, entry.dtype, is_a_buffer))
    return by_layer


def _kind(path: str, weights: list[Weight]) -> str:
    roles = {weight.role for weight in weights}
    rank = max(len(weight.shape) for weight in weights)
    if rank < 2:
        return "norm" if len(roles) > 1 or roles & {"weight", "scale", "gamma"} else "other"
    if rank > 2:
        return "conv"
    is_named_as_a_table = len(roles) == 1 and words(path.rpartition(".")[2]) & _TABLES
    return "embedding" if is_named_as_a_table or roles & _TABLES else "dense"
