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
    recent: dict[int, Any] = {}

    def send(event: Event) -> dict[str, Tensor] | None:
        event = replace(event, natives={})
        if reading is not None and event.layer not in reading:
            return hook(replace(event, tensors={s: _hollow(t) for s, t in event.tensors.items()}))
        new = {slot: t for slot, t in event.tensors.items() if event.serials[slot] not in recent}
        _remember(recent, dict.fromkeys(event.serials.values()))
        return hook(replace(event, tensors=new))

    return send


def receiving(hook: Hook, reading: set[str] | None) -> Hook:
    recent: dict[int, Tensor] = {}

    def receive(event: Event) -> dict[str, Tensor] | None:
        if reading is not None and event.layer not in reading:
            tensors = {slot: _blank(tensor) for slot, tensor in event.tensors.items()}
        else:
            tensors = {
                slot: event.tensors[slot] if slot in event.tensors else recent[serial]
                for slot, serial in event.serials.items()
            }
            _remember(recent, {event.serials[slot]: tensor for slot, tensor in tensors.items()})
        patches = hook(replace(event, tensors=tensors))
        for slot, tensor in (patches or {}).items():
            if event.serials.get(slot) in recent:
                recent[event.serials[slot]] = tensor.astype(tensors[slot].dtype)
        return patches

    return receive


def _hollow(tensor: Tensor) -> Tensor:
    """Its shape, and its dtype if that is a number's, in no bytes."""
    dtype = "bool" if kind_of(tensor.dtype) == "other" else tensor.dtype
    return Tensor.of(np.empty((*tensor.shape, 0)), dtype)


def _blank(hollow: Tensor) -> Tensor:
    return Tensor(np.broadcast_to(np.zeros((), hollow.data.dtype), hollow.shape[:-1]), hollow.dtype)


def _remember(recent: dict[int, Any], latest: dict[int, Any]) -> None:
    for serial, tensor in latest.items():
        recent.pop(serial, None)
        recent[serial] = tensor
    for serial in list(recent)[:-REMEMBERED]:
        del recent[serial]
