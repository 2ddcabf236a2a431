"""numpy's arrays and scalars, rebuilt from the inert record of their pickle."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.tensors import Array
from .checkpoint import Entry, reading
from .dtypes import CODED, stored_as
from .limits import Damaged, check_axes, checked_shape
from .pickles import Pickled

_NUMERIC = re.compile(r"b1|[iu][1248]|f[248]|c(8|16)")


class _PickledArray(NamedTuple):
    data: Any
    dtype: Pickled
    shape: Any
    fortran: bool
    axes: Any = None


def is_array(node: Any) -> bool:
    """Whether it is an array of numbers. Any other is walked as the objects that it is made of."""
    pickled = _pickled(node)
    return pickled is not None and _dtype(pickled.dtype) is not None


def array_entry(path: Path, name: str, node: Pickled) -> Entry:
    pickled = _pickled(node)
    dtype = _dtype(pickled.dtype) if pickled else None
    if not pickled or not dtype:
        raise Damaged(f"{name!r} is not an array of numbers")
    itemsize = stored_as(dtype).itemsize
    stored_shape = checked_shape(name, pickled.shape, itemsize)
    if len(pickled.data) != math.prod(stored_shape) * itemsize:
        raise Damaged(f"{name!r} does not hold the {dtype} {stored_shape} that it declares")
    axes = pickled.axes or range(len(stored_shape))
    check_axes(name, len(axes))

    # Not before it is needed: this may copy bytes that any number of arrays share.
    def load() -> Array:
        with reading(path):
            flat = _elements(pickled.data, pickled.dtype, dtype)
            return flat.reshape(stored_shape, order="F" if pickled.fortran else "C").transpose(axes)

    return Entry(name, tuple(stored_shape[axis] for axis in axes), dtype, load, storage=node)


def as_number(node: Any) -> Any:
    """One of numpy's scalars rebuilt, and anything else as it is."""
    if not _is_numpys(node, "scalar"):
        return node
    dtype = _dtype(node.args[0])
    if dtype is None or dtype != stored_as(dtype).name:  # numpy has no scalar of that dtype
        return node
    return _elements(node.args[1], node.args[0], dtype).reshape(())[()]


def _is_numpys(node: Any, function: str) -> bool:
    return (
        isinstance(node, Pickled)
        and node.args is not None
        and node.name.startswith("numpy.")
        and node.name.endswith(f".{function}")
    )


def _pickled(node: Any) -> _PickledArray | None:
    if _is_numpys(node, "_frombuffer"):  # protocol 5
        data, dtype, shape, order, *axes = node.args
        return _PickledArray(data, dtype, shape, order == "F", *axes)
    if _is_numpys(node, "_reconstruct") and isinstance(node.state, tuple) and len(node.state) == 5:
        _version, shape, dtype, fortran, data = node.state
        return _PickledArray(data, dtype, shape, fortran)
    return None


def _dtype(call: Pickled) -> str | None:
    code = call.args[0]
    if isinstance(code, Pickled):  # one of ml_dtypes', which JAX hands out
        name = code.name.rpartition(".")[2]
        return name if name == "bfloat16" or name in CODED else None
    return np.dtype(code).name if _NUMERIC.fullmatch(code) else None


def _elements(data: Any, call: Pickled, dtype: str) -> Array:
    stored = stored_as(dtype)
    content = data.encode("latin1") if isinstance(data, str) else data  # Python 2 had no bytes
    in_file = stored.newbyteorder(">") if call.state[1] == ">" else stored
    flat = np.frombuffer(content, in_file).astype(stored, copy=False)
    return flat & np.uint8(2 ** CODED[dtype] - 1) if dtype in CODED else flat
