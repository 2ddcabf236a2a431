"""A model's modules and weights as plain data. Recordings store these field names."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Iterable, Iterator

RECURRENT = ("lstm", "gru", "rnn")
# No other setting of a norm is a positive number this small.
MAX_EPSILON = 2e-3
# The setting of a layer whose matrix is kept in fewer bits than it computes with, such as "Q8_0".
STORED_AS = "stored_as"
# The setting of a layer that only cached steps run, where another does its work for the prompt.
ONLY_WHEN_CACHED = "only_when_cached"


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer of a live model."""

    name: str  # dotted, from the model's root
    role: str  # its name within its layer, such as "weight", "bias_ih_l0" or "kernel"
    shape: tuple[int, ...]
    dtype: str
    buffer: bool = False
    trainable: bool = True
    persistent: bool = True
    tied_to: str | None = None  # the first name of the same storage, if this is a later one

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """A value that an exporter folded into a graph, which has no role but its name."""
        return self.buffer and not self.persistent and self.role == self.name

    @property
    def first_name(self) -> str:
        """The name that it shares with every weight that is tied to it."""
        return self.tied_to or self.name


@dataclass(frozen=True)
class Layer:
    """A submodule. The model itself is the layer whose path is empty."""

    path: str
    type: str  # its class's name
    # "dense", "conv", "depthwise", "conv-transpose", "embedding", "norm", "batch-norm", "lstm",
    # "gru", "rnn" or "other". Cells have the kind of their layer.
    kind: str
    weights: tuple[Weight, ...] = ()  # its own, not its children's
    settings: dict[str, Any] = field(default_factory=dict)  # plain numbers, strings and flags
    training: bool = False
    source: str | None = None  # "file:line" of the code that it runs
    fed_by: tuple[str, ...] | None = None  # the nearest weighted layers before it, where known
    alias: str | None = None  # its path in the author's words, where the framework made some up


def ancestors(path: str) -> Iterator[str]:
    """The layer itself, and each that holds it, up to the model."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def size_of(weights: Iterable[Weight]) -> int:
    return sum(weight.size for weight in weights)


def is_matrix(weight: Weight) -> bool:
    return sum(length > 1 for length in weight.shape) > 1 and not weight.buffer


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def epsilon_of(layer: Layer) -> float | None:
    """A norm's one tiny setting. Among several, only those that are named for it count."""
    if not _may_be_norm(layer):
        return None
    tiny = {name: value for name, value in layer.settings.items() if _may_be_epsilon(value)}
    named = {value for name, value in tiny.items() if "eps" in name.lower()}
    # More vectors than a gain and a bias may be a recurrence's, with a least step or the like.
    is_plainly_a_norm = "norm" in layer.kind or len(layer.weights) <= 2
    values = named or set(tiny.values() if is_plainly_a_norm else ())
    return values.pop() if len(values) == 1 else None


def _may_be_norm(layer: Layer) -> bool:
    """A model's own class of norm has no known kind, but its weights are all vectors."""
    if "norm" in layer.kind:
        return True
    return bool(layer.weights) and all(len(weight.shape) < 2 for weight in layer.weights)


def _may_be_epsilon(value: Any) -> bool:
    return isinstance(value, float) and 0 < value <= MAX_EPSILON


@dataclass(frozen=True)
class Inventory:
    """A model's layers, and the fingerprints of its floating-point weights."""

    layers: list[Layer]
    fingerprints: dict[str, int]

    @cached_property
    def by_path(self) -> dict[str, Layer]:
        return {layer.path: layer for layer in self.layers}

    @cached_property
    def weights(self) -> list[Weight]:
        every = (weight for layer in self.layers for weight in layer.weights)
        return [weight for weight in every if weight.name in self.fingerprints]
