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
from ..formats.dtypes import CODED
from ..weights.live import Live, open_weights

_TABLES = {"emb", "embed", "embedding", "embeddings", "wte", "wpe", "tok", "token", "tokens"}
_STATISTICS = ("running_", "moving_", "num_batches")


@dataclass
class _Stored:
    """As much of a `Model` as a map of weights asks for."""

    checkpoint: Checkpoint
    backend: Backend
    found: list[Layer]
    can = Capability.WEIGHTS
    native = None

    def layers(self) -> list[Layer]:
        return self.found

    def read(self, name: str) -> Tensor:
        entry = self.checkpoint.entries[name]
        return (
            Tensor.of(entry.values()) if entry.dtype in CODED else Tensor(entry.load(), entry.dtype)
        )


@contextmanager
def stored_source(source: Any, target: Live) -> Iterator[Live]:
    with open_weights(source, "source", None, ()) as checkpoint:
        layers = [Layer("", "", "other"), *_layers(checkpoint, target)]

        def claimed(backend: Backend) -> int:
            return sum(unit.kind != "other" for unit in units_of(backend, layers))

        # The framework is the one whose layout knows most of the weights' names.
        backend = max([target.model.backend, *backends.declared().values()], key=claimed)
        yield Live(cast(Model, _Stored(checkpoint, backend, layers)), "source")


def _layers(checkpoint: Checkpoint, target: Live) -> Iterator[Layer]:
    shapes = {name: entry.shape for name, entry in checkpoint.entries.items()}
    namesakes = same_names(shapes, {name: w.shape for name, w in target.weights.items()})
    holders = {weight.name: layer for layer in target.layers for weight in layer.weights}
    idle = {name for backend in backends.declared().values() for name in backend.bookkeeping}
    held: dict[str, list[Weight]] = defaultdict(list)
    for name, entry in checkpoint.entries.items():
        path = layer_of(name) if layer_of(name) != name else ""
        role = name[len(path) + bool(path) :]
        like = target.weights.get(namesakes.get(name, ""))
        constant = role.startswith(_STATISTICS) or role in idle or "float" not in entry.dtype
        held[path].append(
            Weight(name, role, entry.shape, entry.dtype, like.buffer if like else constant)
        )
    for path, weights in held.items():
        like_ = next((holders[namesakes[w.name]] for w in weights if w.name in namesakes), None)
        layer = like_ or Layer(path, "", _kind(path, weights))
        # A file's order may be the alphabet's, so it must not count as the order of a run.
        yield replace(layer, path=path, weights=tuple(weights), fed_by=(), alias=None)


def _kind(path: str, weights: list[Weight]) -> str:
    ranks = {weight.role: len(weight.shape) for weight in weights}
    rank = max(ranks.values())
    if rank < 2:
        return "norm" if len(ranks) > 1 or ranks.keys() & {"weight", "scale", "gamma"} else "other"
    if rank > 2:
        return "conv"
    table = len(ranks) == 1 and words(path.rpartition(".")[2]) & _TABLES
    return "embedding" if table or ranks.keys() & _TABLES else "dense"
