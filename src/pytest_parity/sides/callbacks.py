"""Functions that the far end of a channel may call back, by number."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Callbacks:
    def __init__(self) -> None:
        self._functions: dict[int, Callable[[Any], Any]] = {}
        self._numbers = itertools.count()

    @contextmanager
    def offering(self, function: Callable[[Any], Any]) -> Iterator[int]:
        number = next(self._numbers)
        self._functions[number] = function
        try:
            yield number
        finally:
            del self._functions[number]

    def call(self, number: int, value: Any) -> Any:
        return self._functions[number](value)
