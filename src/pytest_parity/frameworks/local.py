"""A model that lives in this interpreter."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, ContextManager, Iterator

from ..numerics.tensors import Tensor
from .protocol import Framework, Layer, Visit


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

    def layers(self) -> list[Layer]:
        return self.adapter.layers(self.model)

    def read(self, name: str) -> Tensor:
        return self.adapter.read(self.model, name)

    def write(self, name: str, tensor: Tensor) -> None:
        self.adapter.write(self.model, name, tensor)

    def intercept(self, visit: Visit) -> ContextManager[None]:
        return self.adapter.intercept(self.model, visit)

    def keeping_state(self) -> ContextManager[None]:
        return self.adapter.keeping_state(self.model)

    @contextmanager
    def rounded(self, names: list[str], dtype: str) -> Iterator[None]:
        with ExitStack() as undo:
            for name in names:
                original = self.read(name).copy()
                undo.callback(self.write, name, original)
                self.write(name, original.astype(dtype))
            yield
