"""MLX has no hooks, so `__call__` is wrapped on the classes of a model's modules."""

from __future__ import annotations

import functools
import weakref
import zlib
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

import mlx.core as mx

from ...core.taps import Hook
from ...core.tensors import Tensor
from ..interrupts import undoing
from ..watcher import Watcher
from .state import eagerly
from .structure import every_array, modules
from .tensors import exactly, export, is_tensor


@contextmanager
def intercept(model: Any, hook: Hook) -> Iterator[None]:
    owned = {id(entry.value) for entry in every_array(model).values()}
    overwritten: dict[int, tuple[Any, Any]] = {}

    def replace(old: Any, new: Tensor) -> Any:
        """In entry, so that code which holds on to the array, as a residual does, sees it too."""
        key, values = id(old), exactly(new, old.dtype)
        if key in owned:
            return values
        alive = weakref.ref(old, lambda _: overwritten.pop(key, None))
        overwritten.setdefault(key, (alive, mx.array(old)))
        old[...] = values
        return old

    def restore() -> None:
        """One that outlives the run is held somewhere, and will be used again."""
        for alive, values in list(overwritten.values()):
            array = alive()
            if array is not None:
                array[...] = values

    watcher = Watcher(hook, is_tensor, export, replace, version)
    with undoing() as undo, wrapping(model, watcher.around):
        undo.callback(restore)
        yield


def version(array: Any) -> int:
    """`x += y` keeps an array's identity, and nothing counts such writes."""
    return zlib.crc32(export(array).data.tobytes())


@contextmanager
def wrapping(model: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Route every call of every module through `around(path, function, args, kwargs)`."""
    every = modules(model)
    paths = {id(module): path for path, module in every.items()}  # a module is not hashable
    inside: set[int] = set()

    def wrap(call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if id(module) not in paths or id(module) in inside:  # as through `super()`
                return call(module, *args, **kwargs)
            inside.add(id(module))
            try:
                return around(paths[id(module)], functools.partial(call, module), args, kwargs)
            finally:
                inside.remove(id(module))

        return wrapper

    kinds = {kind for module in every.values() for kind in type(module).__mro__}
    with ExitStack() as stack:
        stack.enter_context(eagerly())
        for kind in kinds:
            if "__call__" in vars(kind):
                stack.callback(setattr, kind, "__call__", vars(kind)["__call__"])
                kind.__call__ = wrap(vars(kind)["__call__"])  # type: ignore[method-assign]
        yield
