"""A model that lives in this interpreter."""

from __future__ import annotations

import itertools
from contextlib import closing, contextmanager
from typing import Any, Callable, ContextManager, Iterator

from ..numerics.fingerprints import fingerprint
from ..numerics.store import Kept, Store
from ..numerics.tensors import Tensor, kind_of
from .interrupts import undoing
from .protocol import Framework, Gradients, Layer, Offloaded, Seeded, Sighting, Visit

# Of the memory budget, for the true values of weights that are altered. The rest wait on disk.
ORIGINALS_SHARE = 1 / 8


class LocalModel:
    def __init__(self, adapter: Framework, model: Any) -> None:
        self.adapter = adapter
        self.model = model

    @property
    def framework(self) -> str:
        return self.adapter.NAME

    def adopt(self, tensor: Tensor) -> Any:
        return self.adapter.adopt(tensor, self.model)

    def precision(self) -> str | None:
        return self.adapter.precision(self.model)

    def uses_tf32(self) -> bool:
        uses = getattr(self.adapter, "uses_tf32", None)  # only some frameworks can tell
        return bool(uses and uses(self.model))

    def layers(self) -> list[Layer]:
        return self.adapter.layers(self.model)

    def read(self, name: str) -> Tensor:
        return self.adapter.read(self.model, name)

    def write(self, name: str, tensor: Tensor) -> None:
        self.adapter.write(self.model, name, tensor)

    def intercept(self, visit: Visit, reading: set[str] | None = None) -> ContextManager[None]:
        return self.adapter.intercept(self.model, visit)

    def reach(self, run: Seeded) -> dict[Sighting, Tensor] | None:
        return self.adapter.reach(self.model, run)

    def gradients(self, loss: Any, args: Any, kwargs: Any, wide: str | None) -> Gradients:
        return self.adapter.gradients(self.model, loss, args, kwargs, wide)

    def keeping_state(self) -> ContextManager[None]:
        return self.adapter.keeping_state(self.model)

    def resetting(self) -> ContextManager[None]:
        return self.adapter.resetting(self.model)

    def fingerprints(self, dtype: str) -> dict[str, int]:
        weights = (weight for layer in self.layers() for weight in layer.weights)
        floats = [weight.name for weight in weights if kind_of(weight.dtype) == "float"]
        return {name: fingerprint(tensor, dtype) for name, tensor in self._at_hand(floats)}

    def _at_hand(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        for name in names:
            try:
                yield name, self.read(name)
            except Offloaded:
                continue

    def nudged(self, names: list[str], seed: int) -> ContextManager[None]:
        seeds = itertools.count(seed * len(names))
        return self._altered(names, lambda weight: weight.nudged(next(seeds)))

    def rounded(self, names: list[str], dtype: str) -> ContextManager[None]:
        return self._altered(names, lambda weight: weight.astype(dtype))

    @contextmanager
    def _altered(self, names: list[str], alter: Callable[[Tensor], Tensor]) -> Iterator[None]:
        with undoing() as undo:
            store = undo.enter_context(closing(Store(ORIGINALS_SHARE)))

            def restore(name: str, kept: Kept, dtype: str) -> None:
                self.write(name, Tensor(kept.get(), dtype))

            for name, original in self._at_hand(names):
                undo.callback(restore, name, store.keep(original.data), original.dtype)
                self.write(name, alter(original))
            yield
