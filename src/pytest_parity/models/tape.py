"""Carries a cotangent back through the user's code here, to the tensors that a worker returned."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from .. import frameworks
from ..numerics.tensors import Tensor
from ..numerics.trees import map_leaves


class Tape:
    def __init__(self) -> None:
        self._returned: list[Any] = []

    def watch(self, result: Any) -> Any:
        def note(path: str, value: Any) -> Any:
            if frameworks.is_tensor(value):
                self._returned.append(value)
            if _is_torch(value):
                from ..frameworks.torch.reach import watch

                return watch(value)
            return value

        return map_leaves(note, result)

    def pull_back(self, seeds: list[tuple[Any, Tensor]]) -> list[Tensor | None]:
        """A cotangent for each returned tensor. Outside torch, only for those returned as is."""
        if any(map(_is_torch, self._returned)):
            from ..frameworks.torch.reach import pull_back

            return pull_back(seeds, self._returned)
        by_identity = {id(output): cotangent for output, cotangent in seeds}
        return [by_identity.get(id(value)) for value in self._returned]


def _is_torch(value: Any) -> bool:
    framework = frameworks.of_tensor(value)
    return framework is not None and framework.NAME == "torch"


TAPE: ContextVar[Tape | None] = ContextVar("tape", default=None)
