"""Reads Flax's msgpack file in a converter, into which this function is copied."""

from __future__ import annotations

from typing import Any


def read_own(path: str, unpickle: bool) -> dict[str, Any]:
    import numpy as np
    from flax import serialization, traverse_util

    with open(path, "rb") as file:
        tree = serialization.msgpack_restore(file.read())
    found = {}
    for collection in tree.values() if "params" in tree else [tree]:
        for name, array in traverse_util.flatten_dict(collection, sep=".").items():
            found[name] = lambda a=array: np.asarray(
                a, "f4" if a.dtype.name == "bfloat16" else None
            )
    return found
