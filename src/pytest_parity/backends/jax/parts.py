"""What nnx and linen each tell of a model, in one form."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Protocol

import numpy as np

from ..introspection import settings_of, source_of

# Called as `around(path, function, args, kwargs)`, in place of each layer.
Around = Callable[..., Any]

_KINDS = {
    "Linear": "dense", "LinearGeneral": "dense", "Dense": "dense", "DenseGeneral": "dense",
    "Conv": "conv", "ConvTranspose": "conv-transpose", "Embed": "embedding",
    "BatchNorm": "batch-norm", "LayerNorm": "norm", "RMSNorm": "norm", "GroupNorm": "norm",
    "InstanceNorm": "norm",
}  # fmt: skip


@dataclass(frozen=True)
class Held:
    """A weight. `identity` is equal for those that are one."""

    role: str
    value: Any
    is_parameter: bool
    identity: Any


@dataclass
class FlaxLayer:
    type: str
    kind: str = "other"
    settings: dict[str, Any] = field(default_factory=dict)
    source: str | None = None
    held: tuple[Held, ...] = ()

    @property
    def training(self) -> bool:
        drops = self.settings.get("deterministic") is False and self.settings.get("rate", 0) > 0
        return drops or self.settings.get("use_running_average") is False


def kind_named(name: str) -> str:
    return _KINDS.get(name, "other")


def describe(module: Any) -> FlaxLayer:
    attributes = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    attributes.pop("name", None)
    if attributes.get("dtype") is not None:
        attributes["dtype"] = np.dtype(attributes["dtype"]).name
    classes = type(module).__mro__
    stock = next(cls for cls in classes if cls.__module__.startswith("flax."))
    call = next((vars(cls)["__call__"] for cls in classes if "__call__" in vars(cls)), None)
    kind = kind_named(stock.__name__)
    return FlaxLayer(type(module).__name__, kind, settings_of(attributes), source_of(call))


class Flavour(Protocol):
    """A module with these names, for each of Flax's two APIs."""

    def parts(self, model: Any) -> dict[str, FlaxLayer]:
        """Every layer by its path, parents first."""

    def wiring(self, model: Any) -> dict[str, tuple[str, ...]]: ...

    def get(self, model: Any, name: str) -> Any: ...

    def put(self, model: Any, name: str, value: Any) -> None: ...

    def clone(self, model: Any) -> Any:
        """A model with the same arrays, which `put` and running may change in place of this one."""

    def wrapping(self, model: Any, around: Around) -> ContextManager[None]: ...

    def keeping_state(self, model: Any, rng: bool) -> ContextManager[None]:
        """With `rng`, the counters of its random streams are put back too."""
