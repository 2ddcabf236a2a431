"""Checkpoint formats that are not read, named as what they are."""

from __future__ import annotations

import re
from collections.abc import Iterable

_RESTORE = "restore it in its own library, and give the model or its variables in Python"
# A pattern for a file's name, the format, and what to do.
_FORMATS = (
    (r"_(CHECKPOINT_)?METADATA|manifest\.ocdbt|_sharding", "an Orbax checkpoint", _RESTORE),
    (r".*\.msgpack", "Flax's msgpack", _RESTORE),
    (r"saved_model\.pb(txt)?", "a TensorFlow SavedModel", _RESTORE),
    (r".*\.(index|data-\d{5}-of-\d{5})", "a TensorFlow checkpoint", _RESTORE),
)


def foreign(names: Iterable[str]) -> str | None:
    """What the files with these names are, and what to do, if that is known."""
    leaves = [name.rpartition("/")[2] for name in names]
    for pattern, what, remedy in _FORMATS:
        if any(re.fullmatch(pattern, leaf) for leaf in leaves):
            return f"it is {what}, which is not supported; {remedy}"
    return None
