"""Pictures and sounds for a processor alone, chosen so that each of its settings acts on one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..core.tensors import Array
from . import samples


class RawBatch(NamedTuple):
    name: str  # in words. It is stored data
    make: Callable[[], list[Array]]
    options: dict[str, Any] = {}  # noqa: RUF012


def _with_alpha() -> list[Array]:
    alpha = samples.picture(5, 60, 80)[..., :1]
    return [np.concatenate([samples.picture(4, 60, 80), alpha], axis=-1)]


def _uneven_sounds() -> list[Array]:
    return [samples.speech_of_length(row, times) for row, times in enumerate((1.7, 0.4, 1))]


# The plainest comes first.
PICTURES = (
    RawBatch("a picture", lambda: [samples.picture(0)]),
    RawBatch("a small, tall picture", lambda: [samples.picture(1, 37, 11)]),
    RawBatch("a large, wide picture", lambda: [samples.picture(2, 701, 2103)]),
    RawBatch("pictures of two sizes", lambda: [samples.picture(3, 99, 50), samples.picture(0)]),
    RawBatch("a grey picture", lambda: [samples.picture(4, 60, 80)[..., 0]]),
    RawBatch("a picture with transparency", _with_alpha),
)
SOUNDS = (
    RawBatch("speech", lambda: [samples.speech(0)]),
    RawBatch("a padded batch of speech", _uneven_sounds, {"padding": True}),
    RawBatch(
        "speech with a mask", _uneven_sounds, {"padding": True, "return_attention_mask": True}
    ),
    RawBatch("long speech", lambda: [samples.speech_of_length(1, 40)]),
)
