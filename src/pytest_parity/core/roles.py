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
_TRUE_AT_PADDING = re.compile(r"key_padding|^padding_mask$|\.padding_mask$")
_NAME_OF_SOUND = re.compile(r"input_values|wav|audio|speech")
_INTEGERS_BY_NAME: tuple[tuple[str, Role], ...] = (
    ("type|segment", "types"),
    ("position", "positions"),
    ("len", "lengths"),
    ("decoder|target|tgt|prev_output", "target"),
    ("class|speaker|lang", "other"),
)


def role_of(name: str, dtype: str, shape: tuple[int | None, ...]) -> Role:
    name, kind = name.lower(), kind_of(dtype)
    if not shape or kind not in ("float", "integer", "boolean"):
        return "other"
    if re.search(r"past|cache", name):
        return "other"
    if kind == "boolean" or "mask" in name:
        return _role_of_mask(name, len(shape))
    if re.search(r"time_?step", name):
        return "other"
    if kind == "float":
        return _role_of_floats(name, shape)
    if dtype == "uint8" and len(shape) == 4:
        return "image"
    return _role_of_integers(name, len(shape))


def _role_of_mask(name: str, rank: int) -> Role:
    if rank > 2:  # it has more than one value for each row and position
        return "other"
    return "padding" if _TRUE_AT_PADDING.search(name) else "mask"


def _role_of_floats(name: str, shape: tuple[int | None, ...]) -> Role:
    if len(shape) > 3:
        return "image"
    channels = shape[1] if len(shape) == 3 else None
    if channels and channels > 2:  # sound is mono or stereo
        return "features"
    is_long = (shape[-1] or 0) >= MIN_SAMPLES
    return "waveform" if is_long or _NAME_OF_SOUND.search(name) else "features"


def _role_of_integers(name: str, rank: int) -> Role:
    for pattern, role in _INTEGERS_BY_NAME:
        if re.search(pattern, name):
            return role
    return "tokens" if rank <= 2 else "other"
