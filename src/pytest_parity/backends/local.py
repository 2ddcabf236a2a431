"""A model that lives in this interpreter."""

from __future__ import annotations

import itertools
from contextlib import closing, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any, Callable, ContextManager, Iterator, Mapping

import numpy as np

from .. import backends
from ..core.fingerprints import fingerprint
from ..core.modules import Layer, Weight
from ..core.spans import BLOCK, spans
from ..core.store import Kept, Store
from ..core.taps import Hook, Tap
from ..core.tensors import Array, Tensor, kind_of
from ..errors import UsageError
from .interrupts import undoing
from .programs import OpRecorder
from .protocol import Adapter, Angles, Gradients, Offloaded, Rounding, Seeded

# Of the memory budget, for the true values of weights that are altered. The rest wait on disk.
ORIGINALS_SHARE = 1 / 8
# A pipeline holds its models as attributes, or in a list, a dict or a helper that it holds.
PIPELINE_DEPTH = 2


class LocalModel:
    def __init__(self, adapter: Adapter, native: Any) -> None:
        self.adapter, self.native = adapter, native
        self.backend, self.can = adapter.backend, adapter.backend.can

    def adopt(self, tensor: Tensor) -> Any:
        return self.adapter.adopt(tensor, self.native)

    def precision(self) -> str | None:
        return self.adapter.precision(self.native)

    def uses_tf32(self) -> bool:
        return self.adapter.uses_tf32(self.native)

    def is_quantised(self) -> bool:
        with suppress(UsageError):  # a stage may run a model that has no weights of its own
            return bool(self.layers()[0].settings.get("quantised"))
        return False

    def layers(self) -> list[Layer]:
        return self.adapter.layers(self.native)

    def read(self, name: str) -> Tensor:
        return self.adapter.read(self.native, name)

    def write(self, name: str, tensor: Tensor) -> None:
        self.adapter.write(self.native, name, tensor)

    def memory(self) -> Array | None:
        first = [weight.name for weight in self._weights()][:1]
        return next((tensor.data for _, tensor in self._at_hand(first)), None)

    def recorder(self, upcast_from: str | None, cuts: set[Tap]) -> OpRecorder:
        return self.adapter.recorder(self.native, upcast_from, cuts)

    def watching_angles(self, rounded_to: str | None = None) -> ContextManager[Angles | None]:
        return self.adapter.watching_angles(rounded_to)

    def intercept(self, hook: Hook, reading: set[str] | None = None) -> ContextManager[None]:
        return self.adapter.intercept(self.native, hook)

    def gradient_masks(self, run: Seeded) -> dict[Tap, Tensor] | None:
        return self.adapter.gradient_masks(self.native, run)

    def gradients(self, loss: Any, args: Any, kwargs: Any, upcast_from: str | None) -> Gradients:
        return self.adapter.gradients(self.native, loss, args, kwargs, upcast_from)

    def config(self) -> dict[str, Any]:
        return self.adapter.config(self.native)

    def reconfigured(self, name: str, value: Any) -> Any:
        return self.adapter.reconfigured(self.native, name, value)

    def quantise(self, name: str, rows: Tensor) -> Tensor:
        return self.adapter.quantise(self.native, name, rows)

    def widened(self) -> ContextManager[None]:
        return self.adapter.widened(self.native)

    def unrounded(self, clips: dict[str, list[float]], shows_ranges: bool) -> ContextManager[None]:
        return self.adapter.unrounded(self.native, clips, shows_ranges)

    def rounding(self) -> Rounding:
        return self.adapter.rounding(self.native)

    def leeway(self, name: str) -> Tensor:
        return self.adapter.leeway(self.native, name)

    def deployed(self) -> ContextManager[None]:
        return self.adapter.deployed(self.native)

    def keeping_state(self) -> ContextManager[None]:
        return self.adapter.keeping_state(self.native)

    def resetting(self) -> ContextManager[None]:
        return self.adapter.resetting(self.native)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with self.keeping_state(), backends.seeded(seed):
            self.adapter.reseed(self.native, seed)
            yield

    def fingerprints(self, dtype: str) -> dict[str, int]:
        floats = [weight.name for weight in self._weights() if kind_of(weight.dtype) == "float"]
        return {name: fingerprint(tensor, dtype) for name, tensor in self._at_hand(floats)}

    def _weights(self) -> list[Weight]:
        return [weight for layer in self.layers() for weight in layer.weights]

    def _at_hand(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        """These weights with their values, but for those that have none between runs."""
        for name in names:
            try:
                yield name, self.read(name)
            except Offloaded:
                continue

    def perturbed(self, names: list[str], seed: int) -> ContextManager[None]:
        seeds = itertools.count(seed * len(names))
        return self._altered(names, lambda weight: weight.perturbed(next(seeds)))

    def rounded(self, names: list[str], dtype: str) -> ContextManager[None]:
        return self._altered(names, partial(_rounded, dtype))

    @contextmanager
    def _altered(
        self, names: list[str], alter: Callable[[Tensor], Tensor | None]
    ) -> Iterator[None]:
        with undoing() as undo:
            store = undo.enter_context(closing(Store(ORIGINALS_SHARE)))

            def restore(name: str, kept: Kept, dtype: str) -> None:
                self.write(name, Tensor(kept.get(), dtype))

            def kept(tensor: Tensor) -> Tensor:
                return Tensor(store.keep(tensor.data).get(), tensor.dtype)

            substitute = undo.enter_context(self.adapter.substituting(self.native))
            for name, original in self._at_hand(names):
                altered = alter(original)
                if altered and not substitute(name, partial(kept, altered)):
                    undo.callback(restore, name, store.keep(original.data), original.dtype)
                    self.write(name, altered)
            yield


def _rounded(dtype: str, weight: Tensor) -> Tensor | None:
    """In its own dtype. None if rounding leaves it as it is."""
    if weight.dtype == dtype or (dtype == "bfloat16" and _was_saved_in_bfloat16(weight)):
        return None
    data = np.empty(weight.shape, weight.data.dtype)
    for _, index in spans(weight.shape, BLOCK):
        data[index] = weight.part(index).rounded(dtype).data
    return Tensor(data, weight.dtype)


def _was_saved_in_bfloat16(weight: Tensor) -> bool:
    """In float32, the lower half of every value's bits is then zero."""
    if weight.dtype != "float32":
        return False
    parts = (weight.part(index).data for _, index in spans(weight.shape, BLOCK))
    return not any((part.view(np.uint32) & 0xFFFF).any() for part in parts)


def local_model(value: Any) -> LocalModel | None:
    value = backends.runnable(value)
    adapter = backends.of_model(value)
    return LocalModel(adapter, value) if adapter else None


def held_by(pipeline: Any) -> Any:
    """One model made of those that an object holds, each under its attribute's name, or None."""
    models = dict(_held(pipeline, PIPELINE_DEPTH))
    adapters = {backends.of_model(model) for model in models.values()}
    adapter = adapters.pop() if len(adapters) == 1 else None
    return adapter.holding(models) if adapter else None


def _held(value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    for name, part in _parts_of(value).items():
        if backends.of_model(part):
            yield str(name), part
        elif depth > 1:
            for inner_name, model in _held(part, depth - 1):
                yield f"{name}_{inner_name}", model


def _parts_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, (type, ModuleType)):  # what these hold is not the pipeline's own
        return {}
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
