"""What an input is for, as far as its name, dtype and shape show."""

from __future__ import annotations

import re
from typing import Literal

from .tensors import kind_of

Role = Literal[
    "tokens",
    "target",  # a decoder's tokens, beside an encoder's input
    "mask",  # true at the real positions
    "padding",  # true at the others
    "types",  # the segment of each token
    "positions",
    "lengths",
    "image",
    "waveform",
    "features",
    "text",
    "other",
]
# A row of floats this long is sound.
MIN_SAMPLES = 2048


def role_of(name: str, dtype: str, shape: tuple[int | None, ...]) -> Role:
    name, kind = name.lower(), kind_of(dtype)
    if not shape or kind not in ("float", "integer", "boolean"):
        return "other"
    if re.search(r"past|cache", name):
        return "other"
    if len(shape) <= 2 and (kind == "boolean" or "mask" in name):
        return (
            "padding" if re.search(r"key_padding|^padding_mask$|\.padding_mask$", name) else "mask"
        )
    if kind == "boolean" or "mask" in name or re.search(r"time_?step", name):
        return "other"
    if kind == "float" or (dtype == "uint8" and len(shape) == 4):
        if len(shape) > 3:
            return "image"
        mono = len(shape) < 3 or (shape[1] or 1) <= 2
        named = re.search(r"input_values|wav|audio|speech", name)
        return "waveform" if mono and (named or (shape[-1] or 0) >= MIN_SAMPLES) else "features"
    for pattern, role in _BY_NAME:
        if re.search(pattern, name):
            return role
    return "tokens" if len(shape) <= 2 else "other"


_BY_NAME: tuple[tuple[str, Role], ...] = (
    ("type|segment", "types"),
    ("position", "positions"),
    ("len", "lengths"),
    ("decoder|target|tgt|prev_output", "target"),
    ("class|speaker|lang", "other"),
)
