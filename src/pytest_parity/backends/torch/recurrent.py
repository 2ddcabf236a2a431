"""torch's recurrent kernels trust their sizes, so an edit that does not fit corrupts memory."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ...core.trees import leaves
from .tensors import unmoded

_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
TRUSTING = (
    *_LAYERS,
    *(f"{n}_cell" for n in _LAYERS),
    "pack_padded_sequence",
    "pad_packed_sequence",
)


def guarded(name: str, function: Callable[..., Any], args: Any) -> Callable[..., Any]:
    """The kernel, for arguments of the same sizes as these."""
    outline = _outline(name, args)

    def call(*others: Any, **kwargs: Any) -> Any:
        if _outline(name, others) != outline:
            raise ValueError(f"{name} was recorded with other sizes")
        return function(*others, **kwargs)

    return call


def _outline(name: str, args: Any) -> Any:
    """All but the floats' values, the training flag and the choice of the batch's axis."""
    args = list(args)
    with unmoded():
        if name in _LAYERS and len(args) == 9:
            packed = torch.is_tensor(args[1]) and not args[1].is_floating_point()
            args[6 + packed] = None
            if not packed:
                rows, states = args[0].shape[not args[8]], leaves(args[1]).values()
                args[1] = [(len(each), each.shape[1] == rows, each.shape[2]) for each in states]
                args[0], args[8] = (args[0].dim(), args[0].shape[-1]), None
        return [_size(each) for each in leaves(args).values()]


def _size(value: Any) -> Any:
    if not torch.is_tensor(value):
        return None if isinstance(value, float) else value
    return tuple(value.shape) if value.is_floating_point() else value.tolist()
