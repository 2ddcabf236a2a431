"""Convolutions and products in float64, a piece at a time, where the whole would take much memory.

Each function returns None for a call that is better made as it is.
"""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch.nn import functional

# torch unfolds a float64 convolution's input, once for each tap. This many elements stay in cache.
UNFOLDED = 1 << 20
# A weight is upcast this many elements at a time, which stay in cache and need no fresh pages.
UPCAST = 1 << 18
# Thinner bands would make a slow product of a long input.
MIN_BAND = 64


def convolution(
    function: Callable[..., Any],
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """In strips along the first axis after the channels."""
    if isinstance(padding, str) or input.dim() != weight.dim():
        return None
    rank = weight.dim() - 2
    stride, padding, dilation = (_per_axis(each, rank) for each in (stride, padding, dilation))
    reaches = [apart * (taps - 1) + 1 for apart, taps in zip(dilation, weight.shape[2:])]
    lengths = [
        (length + 2 * pad - reach) // step + 1
        for length, pad, reach, step in zip(input.shape[2:], padding, reaches, stride)
    ]
    per_row = math.prod([*input.shape[:2], *weight.shape[2:], *lengths[1:]])
    rows = max(1, UNFOLDED // max(1, per_row), reaches[0])
    if min(lengths) < 1 or rows >= lengths[0] or padding[0] >= reaches[0]:
        return None
    weight, bias = weight.double(), None if bias is None else bias.double()
    result = weight.new_empty((len(input), len(weight), *lengths))
    for first in range(0, lengths[0], rows):
        last = min(first + rows, lengths[0]) - 1
        start, stop = first * stride[0] - padding[0], last * stride[0] - padding[0] + reaches[0]
        beyond = [max(0, -start), max(0, stop - input.shape[2])]
        strip = input[:, :, max(0, start) : stop].double()
        if any(beyond):
            strip = functional.pad(strip, [0, 0] * (rank - 1) + beyond)
        others = (0, *padding[1:])
        result[:, :, first : last + 1] = function(
            strip, weight, bias, stride, others, dilation, groups
        )
    return result


def product(function: Callable[..., Any], input: Any, weight: Any, bias: Any = None) -> Any:
    """In bands of output features."""
    if weight.dim() != 2 or weight.numel() <= UPCAST or (bias is not None and bias.dim() != 1):
        return None
    input, rows = input.double(), max(MIN_BAND, UPCAST // weight.shape[1])
    result = input.new_empty((*input.shape[:-1], len(weight)))
    for first in range(0, len(weight), rows):
        band = slice(first, first + rows)
        part = None if bias is None else bias[band].double()
        result[..., band] = function(input, weight[band].double(), part)
    return result


def _per_axis(setting: Any, rank: int) -> tuple[int, ...]:
    values = tuple(setting) if isinstance(setting, (tuple, list)) else (setting,)
    return values * rank if len(values) == 1 else values


PIECEWISE: dict[Any, Callable[..., Any]] = {
    torch.conv1d: convolution,
    torch.conv2d: convolution,
    torch.conv3d: convolution,
    functional.linear: product,
}
