"""torch's recurrent kernels trust their sizes, so an edit that does not fit corrupts memory."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ...core.trees import leaves
from .tensors import unmoded

LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
TRUSTING = (
    *LAYERS,
    *(f"{n}_cell" for n in LAYERS),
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
    with unmoded():
        if name in LAYERS and len(args) == 9:
            args = _fixed_arguments(args)
        return [_size(value) for value in leaves(list(args)).values()]


def _fixed_arguments(args: Any) -> list[Any]:
    """Of a whole layer's kernel, which takes packed and padded sequences in different ways."""
    is_packed = torch.is_tensor(args[1]) and not args[1].is_floating_point()
    if is_packed:
        *others, _training, bidirectional = args
        return [*others, bidirectional]
    sequence, states, *settings, _training, bidirectional, batch_first = args
    rows = sequence.shape[0] if batch_first else sequence.shape[1]
    state_sizes = [
        (len(state), state.shape[1] == rows, state.shape[2]) for state in leaves(states).values()
    ]
    return [sequence.dim(), sequence.shape[-1], state_sizes, *settings, bidirectional]


def _size(value: Any) -> Any:
    if not torch.is_tensor(value):
        return None if isinstance(value, float) else value
    return tuple(value.shape) if value.is_floating_point() else value.tolist()
