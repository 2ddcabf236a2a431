"""The causes that a finding may have. docs/causes.md explains each."""

from __future__ import annotations

from typing import Literal

Cause = Literal[
    "unknown",
    "norm-epsilon",
    "activation",
    "training-mode",
    "sampling",
    "weight-transposed",
    "weight-permuted",
    "weight-differs",
    "buffer-differs",
    "scale",
    "offset",
    "shift",
    "layout",
    "missing-op",
    "extra-op",
    "wrong-op",
    "op-order",
    "inputs",
    "padding",
    "mask",
    "rope",
    "precision",
    "cache",
    "non-finite",
    "shape",
    "dtype",
    "structure",
    "incomplete",
    "tokenizer",
    "setting",
    "error",
]

# Of a side that disagrees with itself.
RANDOM: tuple[Cause, ...] = ("training-mode", "sampling")
# These are mended in a checkpoint, and not in the code.
OF_WEIGHTS: tuple[Cause, ...] = (
    "weight-transposed",
    "weight-permuted",
    "weight-differs",
    "buffer-differs",
)
