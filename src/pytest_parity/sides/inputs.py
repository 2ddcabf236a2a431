"""The arguments that both sides are given, and the copy of them that each run gets."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import backends
from ..core.tensors import Array, Tensor, kind_of
from ..core.trees import leaves, map_leaves
from ..errors import UsageError
from .proxy import Proxy

# Makes a tensor of one framework, on a model's device.
Adopt = Callable[[Tensor], Any]
# What is done to each floating-point input.
Alter = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, value: Any) -> Inputs:
        """A plain tuple is positional arguments, a mapping keywords, anything else one argument."""
        if isinstance(value, Inputs):
            return value
        if type(value) is tuple:
            return cls(value)
        if isinstance(value, Mapping):
            return cls((), dict(value.items()))
        return cls((value,))

    @property
    def is_empty(self) -> bool:
        return not self.args and not self.kwargs

    def as_given(self) -> Any:
        """In the plainest form that `of` takes."""
        if self.kwargs:
            return self if self.args else self.kwargs
        is_one_tensor = len(self.args) == 1 and backends.is_tensor(self.args[0])
        return self.args[0] if is_one_tensor else self.args

    def tensors(self) -> list[Tensor]:
        values = leaves((self.args, self.kwargs)).values()
        return [backends.export(value) for value in values if backends.is_tensor(value)]

    def float_dtypes(self) -> set[str]:
        return {tensor.dtype for tensor in self.tensors() if kind_of(tensor.dtype) == "float"}

    def has_floats(self) -> bool:
        return bool(self.float_dtypes())

    def has_padding_mask(self) -> bool:
        """Whether an input looks like an attention mask that hides something."""
        grids = (tensor.values() for tensor in self.tensors() if len(tensor.shape) == 2)
        return any(grid.dtype.kind in "biu" and set(np.unique(grid)) == {0, 1} for grid in grids)

    def copied(self, adopt: Adopt | None, alter: Alter | None) -> Inputs:
        """Without `adopt`, each tensor stays in its own framework."""
        copies: dict[int, Any] = {}  # self-attention tells its case by `query is key`

        def copy_once(path: str, value: Any) -> Any:
            if id(value) not in copies:
                copies[id(value)] = _copy_of(value, adopt, alter)
            return copies[id(value)]

        args, kwargs = map_leaves(copy_once, (self.args, self.kwargs), fresh=True)
        return Inputs(args, kwargs)


def _copy_of(value: Any, adopt: Adopt | None, alter: Alter | None) -> Any:
    framework = backends.of_tensor(value)
    if framework is None:
        return _copy_of_object(value)
    if adopt is None and alter is None:
        return framework.copy(value)
    tensor = framework.export(value)
    if alter and kind_of(tensor.dtype) == "float":
        tensor = alter(tensor)
    converted = adopt(tensor) if adopt else framework.adopt(tensor, value)
    if type(converted) is np.ndarray and isinstance(value, np.ndarray):
        return _in_class_of(value, converted)
    return converted


def _in_class_of(original: Array, values: Array) -> Array:
    """A masked array keeps its mask, and a matrix its way of multiplying."""
    if type(original) is np.ndarray:
        return values
    alike = copy.deepcopy(original).astype(values.dtype)
    np.asarray(alike)[...] = values
    return alike


def _copy_of_object(value: Any) -> Any:
    if isinstance(value, Iterator):
        raise UsageError("a generator can feed only one side; wrap the input in list()")
    if isinstance(value, Proxy) or callable(value):
        return value
    try:
        return copy.deepcopy(value)
    except Exception:  # such as an open file, which the sides must share
        return value
