"""What the backward passes of all frameworks share: finding padding, and ordering gradients."""

from __future__ import annotations

from typing import Iterator, Mapping

from ..core.taps import Calls, Event, Tap, rows_that_count
from ..core.tensors import Array, Tensor


class PaddingFinder:
    """Follows one forward and backward pass. A row whose gradient is all zeros is padding."""

    def __init__(self) -> None:
        self._calls = Calls()
        self._serials: dict[Tap, int] = {}
        self._seen: set[int] = set()
        self._masks: dict[int, Tensor | None] = {}  # by serial. None if every row counts

    def new_tensors(self, event: Event) -> Iterator[tuple[str, int]]:
        """The slot and the serial of each tensor that no earlier event has shown."""
        for slot, tap in self._calls.taps(event).items():
            serial = event.serials[slot]
            self._serials[tap] = serial
            if serial not in self._seen:
                self._seen.add(serial)
                yield slot, serial

    def note_gradient(self, serial: int, is_zero: Array) -> None:
        self._masks[serial] = rows_that_count(is_zero)

    def masks(self) -> dict[Tap, Tensor] | None:
        """For the taps that have padding. None if no gradient arrived at all."""
        if not self._masks:
            return None
        by_tap = {tap: self._masks.get(serial) for tap, serial in self._serials.items()}
        return {tap: mask for tap, mask in by_tap.items() if mask is not None}


class CallOrder:
    """For a framework that does not tell in which order its gradients arrive.

    That order is the reverse of the layers' first calls.
    """

    def __init__(self) -> None:
        self._turns: dict[str, int] = {}

    def note_call(self, layer: str) -> None:
        self._turns.setdefault(layer, len(self._turns))

    def backward(self, paths: Mapping[str, str]) -> list[str]:
        """The weights in the order of the backward pass. `paths` says where each one lies."""
        return sorted(paths, key=lambda name: -self._turn_of(paths[name]))

    def _turn_of(self, path: str) -> int:
        """What was never called takes the turn of the nearest layer around it."""
        while path and path not in self._turns:
            path = path.rpartition(".")[0]
        return self._turns.get(path, 0)
