"""Carries a cotangent back through the user's code here, to the tensors that a worker returned."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from .. import backends
from ..core.tensors import Tensor
from ..core.trees import map_leaves


class Tape:
    def __init__(self) -> None:
        self._returned: list[Any] = []

    def watch(self, result: Any) -> Any:
        def note(path: str, value: Any) -> Any:
            if backends.is_tensor(value):
                self._returned.append(value)
            adapter = backends.of_tensor(value)
            return adapter.watch(value) if adapter else value

        return map_leaves(note, result)

    def pull_back(self, seeds: list[tuple[Any, Tensor]]) -> list[Tensor | None]:
        """A cotangent for each returned tensor, from the first backend that gives one."""
        adapters = dict.fromkeys(filter(None, map(backends.of_tensor, self._returned)))
        found = [adapter.pull_back(seeds, self._returned) for adapter in adapters]
        return [next(filter(None, each), None) for each in zip(*found)]


TAPE: ContextVar[Tape | None] = ContextVar("tape", default=None)
