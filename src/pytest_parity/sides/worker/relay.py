"""Events across the pipe. One tensor passes many layer boundaries, and is sent for the first."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ...core.taps import Event, Hook
from ...core.tensors import Tensor, kind_of

# Both ends remember this many of the latest tensors, enough to span a residual block.
REMEMBERED = 16


def sending(hook: Hook, reading: set[str] | None) -> Hook:
    """The worker's end. It leaves out each tensor that the other end still remembers."""
    already_sent: dict[int, None] = {}  # by serial

    def send(event: Event) -> dict[str, Tensor] | None:
        if _is_read(event, reading):
            tensors = {
                slot: tensor
                for slot, tensor in event.tensors.items()
                if event.serials[slot] not in already_sent
            }
            _remember(already_sent, dict.fromkeys(event.serials.values()))
        else:
            tensors = {slot: _without_values(tensor) for slot, tensor in event.tensors.items()}
        return hook(replace(event, tensors=tensors, natives={}))

    return send


def receiving(hook: Hook, reading: set[str] | None) -> Hook:
    """The parent's end. It puts back the tensors that were left out."""
    received: dict[int, Tensor] = {}  # by serial

    def receive(event: Event) -> dict[str, Tensor] | None:
        if _is_read(event, reading):
            tensors = _all_tensors(event, received)
            _remember(received, {event.serials[slot]: tensor for slot, tensor in tensors.items()})
        else:
            tensors = {slot: _as_zeros(tensor) for slot, tensor in event.tensors.items()}
        patches = hook(replace(event, tensors=tensors))
        # A patched tensor keeps its serial, and will not be sent again with its new values.
        for slot, patch in (patches or {}).items():
            if event.serials.get(slot) in received:
                received[event.serials[slot]] = patch.astype(tensors[slot].dtype)
        return patches

    return receive


def _is_read(event: Event, reading: set[str] | None) -> bool:
    """Whether the hook needs the values at this layer. With None, it needs all."""
    return reading is None or event.layer in reading


def _all_tensors(event: Event, received: dict[int, Tensor]) -> dict[str, Tensor]:
    return {
        slot: event.tensors[slot] if slot in event.tensors else received[serial]
        for slot, serial in event.serials.items()
    }


def _without_values(tensor: Tensor) -> Tensor:
    """A last axis of length 0 lets its shape travel in no bytes, and its dtype if a number's."""
    dtype = "bool" if kind_of(tensor.dtype) == "other" else tensor.dtype
    return Tensor.of(np.empty((*tensor.shape, 0)), dtype)


def _as_zeros(valueless: Tensor) -> Tensor:
    """In the shape that it had before `_without_values`, and still in no memory."""
    zero = np.zeros((), valueless.data.dtype)
    return Tensor(np.broadcast_to(zero, valueless.shape[:-1]), valueless.dtype)


def _remember(memory: dict[int, Any], latest: dict[int, Any]) -> None:
    """Both ends call this with the same serials, and so forget the same tensors."""
    for serial, tensor in latest.items():
        memory.pop(serial, None)  # so that it moves to the end
        memory[serial] = tensor
    for serial in list(memory)[:-REMEMBERED]:
        del memory[serial]
