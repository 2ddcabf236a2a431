"""The backends, found by name or by value. No other package names a framework.

A backend in another package imports what it needs from here: see docs/backends.md.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import random
import re
import sys
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any, Iterator

import numpy as np

from ..core.modules import Layer, Weight
from ..core.tensors import Tensor
from ..errors import UsageError, suggest
from .protocol import Adapter, Backend, Capability, Scheme
from .watcher import Watcher

__all__ = ["Backend", "Capability", "Layer", "Scheme", "Tensor", "Watcher", "Weight"]

ENTRY_POINTS = "pytest_parity.backends"
# Keras comes before torch, because on the torch backend its layers are torch modules too.
BUILT_IN = ("keras", "torch", "jax", "mlx", "onnx", "gguf", "trace", "numpy")
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of memory|resource.?exhausted|bad.?alloc|(can't|cannot|failed to) allocate",
    re.IGNORECASE,
)


@lru_cache(maxsize=None)
def declared() -> dict[str, Backend]:
    """Other packages' come first, since their models may be subclasses of a built-in one's."""
    found: Any = importlib.metadata.entry_points()
    # Before Python 3.10, which a worker may run on, it is a dict.
    points = (
        found.select(group=ENTRY_POINTS)
        if sys.version_info >= (3, 10)
        else found.get(ENTRY_POINTS, ())
    )
    backends = {name: importlib.import_module(f"{__name__}.{name}").BACKEND for name in BUILT_IN}
    for point in {point.value: point for point in points}.values():
        backend = _load(point, backends)
        backends = {backend.name: backend, **backends}
    return backends


def _load(point: Any, others: dict[str, Backend]) -> Backend:
    start = f"the backend {point.name!r} ({point.value})"
    remedy = "mend or uninstall its package"
    try:
        backend = point.load()
    except Exception as error:
        raise UsageError(f"{start} does not import ({error!r}); {remedy}") from error
    if not isinstance(backend, Backend):
        raise UsageError(f"{start} is a {type(backend).__name__}, not a Backend; {remedy}")
    taken = {name for each in others.values() for name in (each.name, *each.schemes)}
    if clash := sorted({*taken, "py"} & {backend.name, *backend.schemes}):
        raise UsageError(f"{start} takes the name {clash[0]!r}, which another has; {remedy}")
    return backend


def backend_named(name: str) -> Backend:
    known = {alias: each for each in declared().values() for alias in (each.name, *each.aliases)}
    if name not in known:
        raise UsageError(f"unknown framework {name!r}; {suggest(name, known)}")
    return known[name]


def named(name: str) -> Adapter:
    return _adapter(backend_named(name).name)


@lru_cache(maxsize=None)
def _adapter(name: str) -> Adapter:
    backend = declared()[name]
    require(backend.libraries[0], name if name in BUILT_IN else None)
    return Adapter(backend, importlib.import_module(backend.adapter))


def installed(name: str) -> bool:
    return name in declared() and importable(declared()[name].libraries[0])


def active() -> list[Adapter]:
    """The adapters whose framework is already imported. No value can belong to another."""
    return [
        _adapter(name)
        for name, backend in declared().items()
        if any(map(sys.modules.get, backend.libraries)) and installed(name)
    ]


def of_function(function: Any) -> Adapter | None:
    """The framework that defines a function such as `torch.relu`, or that compiled it."""
    if isinstance(function, np.ufunc):
        return named("numpy")
    modules = (getattr(each, "__module__", None) or "" for each in (type(function), function))
    libraries = [module.partition(".")[0] for module in modules]
    names = (name for lib in libraries for name, its in declared().items() if lib in its.libraries)
    return next((_adapter(name) for name in names if installed(name)), None)


def require(library: str, extra: str | None) -> None:
    if not importable(library):
        remedy = (
            f"it comes with the [{extra}] extra: in a clone of pytest-parity, run "
            f"`pip install '.[{extra}]'`"
        )
        raise UsageError(
            f"{library} is not installed in {sys.executable}; {remedy if extra else 'install it'}"
        )


def importable(library: str) -> bool:
    if library in sys.modules:
        return sys.modules[library] is not None
    return importlib.util.find_spec(library) is not None


def of_tensor(value: Any) -> Adapter | None:
    if value is None or type(value) in (bool, int, float, str, tuple, list, dict):
        return None
    if type(value) is np.ndarray and len(declared()) == len(BUILT_IN):
        return _adapter("numpy")  # with no need to ask each framework
    return next((each for each in active() if each.is_tensor(value)), None)


def of_model(value: Any) -> Adapter | None:
    return next((each for each in active() if each.is_model(value)), None)


def runnable(value: Any) -> Any:
    made = (each.runnable(value) for each in active())
    return next((model for model in made if model is not None), value)


def is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or of_tensor(value) is not None


def export(value: Any) -> Tensor:
    """Any framework's tensor, or plain numbers, as a neutral tensor."""
    if isinstance(value, Tensor):
        return value
    adapter = of_tensor(value)
    return adapter.export(value) if adapter else Tensor.of(value)


def is_out_of_memory(error: BaseException) -> bool:
    """Few libraries have a type for it, and a worker passes on only the text."""
    last = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(last))


@contextmanager
def running(upcast_from: str | None = None) -> Iterator[None]:
    """Inference in every active framework, since one function may use several."""
    with ExitStack() as stack:
        for adapter in active():
            stack.enter_context(adapter.running(upcast_from))
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(keeping_rng())
        random.seed(seed)
        for adapter in active():
            stack.enter_context(adapter.seeded(seed))
        yield


@contextmanager
def keeping_rng() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        for adapter in active():
            stack.enter_context(adapter.keeping_rng())
        yield
