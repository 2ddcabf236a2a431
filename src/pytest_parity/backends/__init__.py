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
    backends = {name: importlib.import_module(f"{__name__}.{name}").BACKEND for name in BUILT_IN}
    for point in _entry_points():
        backend = _load(point, backends)
        backends = {backend.name: backend, **backends}
    return backends


def _entry_points() -> list[Any]:
    """Each once, though a package that is on the path twice is listed twice."""
    every: Any = importlib.metadata.entry_points()
    if sys.version_info >= (3, 10):
        points = every.select(group=ENTRY_POINTS)
    else:  # a worker may run on an older Python, where it is a dict
        points = every.get(ENTRY_POINTS, ())
    return list({point.value: point for point in points}.values())


def _load(point: Any, others: dict[str, Backend]) -> Backend:
    start = f"the backend {point.name!r} ({point.value})"
    remedy = "mend or uninstall its package"
    try:
        backend = point.load()
    except Exception as error:
        raise UsageError(f"{start} does not import ({error!r}); {remedy}") from error
    if not isinstance(backend, Backend):
        raise UsageError(f"{start} is a {type(backend).__name__}, not a Backend; {remedy}")
    taken = {"py"}
    for known in others.values():
        taken.update([known.name, *known.schemes])
    clashes = taken & {backend.name, *backend.schemes}
    if clashes:
        raise UsageError(f"{start} takes the name {min(clashes)!r}, which another has; {remedy}")
    return backend


def backend_named(name: str) -> Backend:
    known: dict[str, Backend] = {}
    for backend in declared().values():
        known.update(dict.fromkeys([backend.name, *backend.aliases], backend))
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
    # A compiled function has the module of the user's own, and only its type is the framework's.
    for witness in (type(function), function):
        module = getattr(witness, "__module__", None) or ""
        library = module.partition(".")[0]
        for name, backend in declared().items():
            if library in backend.libraries and installed(name):
                return _adapter(name)
    return None


def require(library: str, extra: str | None) -> None:
    if importable(library):
        return
    remedy = "install it"
    if extra:
        remedy = (
            f"it comes with the [{extra}] extra: in a clone of pytest-parity, run "
            f"`pip install '.[{extra}]'`"
        )
    raise UsageError(f"{library} is not installed in {sys.executable}; {remedy}")


def importable(library: str) -> bool:
    if library in sys.modules:
        return sys.modules[library] is not None
    return importlib.util.find_spec(library) is not None


def of_tensor(value: Any) -> Adapter | None:
    if value is None or type(value) in (bool, int, float, str, tuple, list, dict):
        return None
    if type(value) is np.ndarray and len(declared()) == len(BUILT_IN):
        return _adapter("numpy")  # with no need to ask each framework
    return next((adapter for adapter in active() if adapter.is_tensor(value)), None)


def of_model(value: Any) -> Adapter | None:
    return next((adapter for adapter in active() if adapter.is_model(value)), None)


def runnable(value: Any) -> Any:
    """The model that stands for something such as an exported program, or else `value` itself."""
    for adapter in active():
        model = adapter.runnable(value)
        if model is not None:
            return model
    return value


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
    if isinstance(error, MemoryError):
        return True
    last_line = str(error).strip().rpartition("\n")[2]
    return bool(_OUT_OF_MEMORY.search(f"{type(error).__name__}: {last_line}"))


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
