"""What every framework adapter offers, and the plain data that it answers with."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Dict, List, Optional, Protocol, Tuple

from ..errors import UsageError
from ..numerics.tensors import HALF, Tensor, coarsest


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


@dataclass(frozen=True)
class Event:
    """The entry to a layer or the exit from it, with the tensors that pass, by argument path.

    The tensors are views that hold only until the visit returns.
    """

    layer: str
    edge: str  # "in" or "out"
    tensors: dict[str, Tensor]
    serials: dict[str, int]  # equal for as long as a tensor is the same object, unchanged
    skippable: bool = False  # the visit may answer with the layer's `RESULT`


@dataclass(frozen=True)
class Route:
    """What one top-k, argmax or sort chose, as a router does among experts."""

    scores: Tensor  # a standardised corner of them, by which the call is known
    chosen: Tensor  # for each row, the indices in the order of their scores
    width: int


@dataclass(frozen=True)
class RunOptions:
    upcast: bool = False  # it is a run in float64
    # In float64: the dtype that tensors claim to have, for code that checks it.
    claimed_dtype: str | None = None
    # In float64: round otherwise wherever a kernel falls back, to show what that costs.
    dither: bool = False
    # The choices to make where they tie. With None, a run in its own precision logs none.
    routes: tuple[Route, ...] | None = None
    slack: float = 0.0  # of a row's largest score: two scores this close are tied


@dataclass
class RunLog:
    """What a run showed of a side's arithmetic."""

    autocast: str | None = None
    tf32: bool = False  # known only of a worker's run
    # The operations that refused float64, and the dtype that each ran in.
    fallbacks: dict[str, str] = field(default_factory=dict)
    no_float64: bool = False  # its device has none
    routes: list[Route] = field(default_factory=list)
    ties: int = 0  # the rows that took the choice in `RunOptions.routes` for their own

    def note_autocast(self, dtype: str) -> None:
        if dtype in HALF:
            self.autocast = coarsest(self.autocast, dtype)

    def add(self, other: RunLog) -> None:
        self.note_autocast(other.autocast or "")
        self.tf32 |= other.tf32
        self.no_float64 |= other.no_float64
        for name, dtype in other.fallbacks.items():
            self.fallbacks[name] = coarsest(self.fallbacks.get(name), dtype)
        self.routes += other.routes
        self.ties += other.ties


class Offloaded(UsageError):
    """A weight has no values between runs."""


# Returns the tensors to go on with in place of the event's own, if any.
Visit = Callable[[Event], Optional[Dict[str, Tensor]]]
# In a visit's answer: what the layer returns. It is then not called, and its exit shows no tensor.
RESULT = "->"
# Where a tensor was seen: the layer, its call from 0, "in" or "out", and the argument's path.
Sighting = Tuple[str, int, str, str]
# Runs a model, and returns native outputs, each with the cotangent to send back through it.
Seeded = Callable[[], List[Tuple[Any, Tensor]]]
# The loss, and the gradient of each parameter that it reaches, in backward order.
Gradients = Tuple[Tensor, Dict[str, Tensor]]


class Framework(Protocol):
    """An adapter is a module with these names."""

    NAME: str

    def is_tensor(self, value: Any) -> bool: ...

    def is_model(self, value: Any) -> bool: ...

    def export(self, value: Any) -> Tensor:
        """A tensor's values on the host, sharing memory where that is possible."""

    def adopt(self, tensor: Tensor, model: Any = None) -> Any:
        """A fresh native tensor, on the device of `model`, which may also be a tensor."""

    def copy(self, value: Any) -> Any:
        """A native tensor that later writes to `value` do not reach."""

    def running(self, wide: str | None) -> ContextManager[None]:
        """Inference. With `wide`, in float64 if it can be, for code whose precision is `wide`."""

    def keeping_rng(self) -> ContextManager[None]: ...

    def keeping_state(self, model: Any) -> ContextManager[None]:
        """Afterwards, put back what running the model may change."""

    def resetting(self, model: Any) -> ContextManager[None]:
        """The same but for its random state, so that two runs of a random model differ."""

    def precision(self, model: Any) -> str | None:
        """The dtype of most of the model's floating-point parameters."""

    def layers(self, model: Any) -> list[Layer]:
        """Every layer once, parents first."""

    def read(self, model: Any, name: str) -> Tensor:
        """A weight's values, which may share its memory."""

    def write(self, model: Any, name: str, tensor: Tensor) -> None: ...

    def intercept(self, model: Any, visit: Visit) -> ContextManager[None]:
        """Call `visit` at the entry to and exit from every layer."""

    def reach(self, model: Any, run: Seeded) -> dict[Sighting, Tensor] | None:
        """Which elements of inner tensors the outputs depend on, for those with idle rows.

        None if the model cannot be differentiated.
        """

    def gradients(
        self, model: Any, loss: Callable[..., Any], args: Any, kwargs: Any, wide: str | None
    ) -> Gradients:
        """Differentiate `loss(model, *args, **kwargs)`, in float64 with `wide` if it can be."""


class Model(Protocol):
    """A model wherever it lives. Checks use this, and never ask which kind they have."""

    @property
    def framework(self) -> str: ...

    def adopt(self, tensor: Tensor) -> Any:
        """An input for the model."""

    def precision(self) -> str | None: ...

    def layers(self) -> list[Layer]: ...

    def read(self, name: str) -> Tensor: ...

    def write(self, name: str, tensor: Tensor) -> None: ...

    def intercept(self, visit: Visit, reading: set[str] | None = None) -> ContextManager[None]:
        """At a layer that the visit is not `reading`, tensors may lack their values."""

    def reach(self, run: Seeded) -> dict[Sighting, Tensor] | None: ...

    def gradients(self, loss: Any, args: Any, kwargs: Any, wide: str | None) -> Gradients:
        """`loss` is a callable of the interpreter in which the model lives."""

    def keeping_state(self) -> ContextManager[None]: ...

    def resetting(self) -> ContextManager[None]: ...

    def fingerprints(self, dtype: str) -> dict[str, int]:
        """Of every floating-point weight that is not offloaded, as it would be in `dtype`."""

    def nudged(self, names: list[str], seed: int) -> ContextManager[None]:
        """Hold these weights one unit in the last place away from their values."""

    def rounded(self, names: list[str], dtype: str) -> ContextManager[None]:
        """Hold these weights at the values that they would have in `dtype`."""
