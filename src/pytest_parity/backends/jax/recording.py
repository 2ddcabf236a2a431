"""Records JAX's primitives, as eager code binds them."""

from __future__ import annotations

import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ContextManager, Iterator

import numpy as np
from jax.extend.core import Primitive
from jax.extend.linear_util import WrappedFun

from ...core.tensors import Array, Tensor
from ..recording import BaseOpRecorder
from .eager import eagerly
from .tensors import adopt, is_concrete, is_traced
from .upcast import running

# In the words that the other frameworks share.
_SYNONYMS = {
    "convert_element_type": "to", "concatenate": "cat", "logistic": "sigmoid", "reduce_sum": "sum",
    "reduce_max": "amax", "select_n": "where", "dot_general": "matmul", "max": "maximum",
    "min": "minimum", "broadcast_in_dim": "expand", "rev": "flip", "integer_pow": "pow",
}  # fmt: skip


class JaxOpRecorder(BaseOpRecorder):
    @contextmanager
    def recording(self) -> Iterator[None]:
        bind, watched = Primitive.bind, [threading.get_ident()]

        def noting(primitive: Any, *args: Any, **params: Any) -> Any:
            if threading.get_ident() not in watched or not _is_one_operation(args, params):
                return bind(primitive, *args, **params)
            thread = watched.pop()  # JAX binds again to compile
            try:
                arguments = self.arguments(map(_literal, args), params)
                result = bind(primitive, *args, **params)
            finally:
                watched.append(thread)
            name = _SYNONYMS.get(primitive.name, primitive.name)
            self.note(name, partial(_bound, primitive), arguments, result)
            return result

        with ExitStack() as stack:
            stack.callback(setattr, Primitive, "bind", bind)
            Primitive.bind = noting
            yield

    def describe(self, value: Any) -> tuple[tuple[int, ...], str] | None:
        return (tuple(value.shape), value.dtype.name) if is_concrete(value) else None

    def like(self, values: Array, native: Any) -> Any:
        dtype: Any = getattr(native, "dtype", values.dtype)
        alike = (dtype.kind in "biu") == (values.dtype.kind in "biu")
        return adopt(Tensor.of(values, dtype.name if alike else None))

    def running(self) -> ContextManager[None]:
        return running(self.upcast_from) if self.upcast_from else eagerly()


def _is_one_operation(args: Any, params: dict[str, Any]) -> bool:
    """On values. A custom derivative calls the model's own code, whose primitives are then seen."""
    calls_code = "subfuns" in params or any(isinstance(arg, WrappedFun) for arg in args)
    return not calls_code and not any(map(is_traced, args))


def _literal(value: Any) -> Any:
    """A Python number in the model's code has become numpy's by now."""
    return value[()] if isinstance(value, np.ndarray) and not value.shape else value


def _bound(primitive: Any, *args: Any, **params: Any) -> Any:
    return primitive.bind(*args, **params)
