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
    stride = _per_axis(stride, rank)
    padding = _per_axis(padding, rank)
    dilation = _per_axis(dilation, rank)
    # On each axis: how much of the input one output reads, and how many outputs there are.
    reaches = [apart * (taps - 1) + 1 for apart, taps in zip(dilation, weight.shape[2:])]
    lengths = [
        (length + 2 * pad - reach) // step + 1
        for length, pad, reach, step in zip(input.shape[2:], padding, reaches, stride)
    ]
    per_row = math.prod([*input.shape[:2], *weight.shape[2:], *lengths[1:]])
    rows = max(1, UNFOLDED // max(1, per_row), reaches[0])
    is_invalid = min(lengths) < 1  # torch's own error says why
    is_one_strip = rows >= lengths[0]
    reads_only_padding = padding[0] >= reaches[0]  # some outputs do, so a strip could be empty
    if is_invalid or is_one_strip or reads_only_padding:
        return None
    weight = weight.double()
    bias = None if bias is None else bias.double()
    other_padding = (0, *padding[1:])  # a strip has its own along the first axis
    result = weight.new_empty((len(input), len(weight), *lengths))
    for first in range(0, lengths[0], rows):
        last = min(first + rows, lengths[0]) - 1
        start = first * stride[0] - padding[0]
        stop = last * stride[0] - padding[0] + reaches[0]
        strip = _strip(input, start, stop)
        result[:, :, first : last + 1] = function(
            strip, weight, bias, stride, other_padding, dilation, groups
        )
    return result


def _strip(input: Any, start: int, stop: int) -> Any:
    """In float64, with zeros for the rows that lie beyond either end."""
    strip = input[:, :, max(0, start) : stop].double()
    beyond = [max(0, -start), max(0, stop - input.shape[2])]
    if not any(beyond):
        return strip
    later_axes = [0, 0] * (input.dim() - 3)
    return functional.pad(strip, later_axes + beyond)


def product(function: Callable[..., Any], input: Any, weight: Any, bias: Any = None) -> Any:
    """In bands of output features."""
    if weight.dim() != 2 or weight.numel() <= UPCAST or (bias is not None and bias.dim() != 1):
        return None
    input = input.double()
    rows = max(MIN_BAND, UPCAST // weight.shape[1])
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
