"""The framework adapters, found by name or by value. No other package imports a framework."""

from __future__ import annotations

import importlib
import importlib.util
import random
import sys
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any, Iterator, cast

import numpy as np

from ..errors import UsageError, suggest
from ..numerics.tensors import Tensor
from .protocol import Framework

# Each adapter with the libraries that it speaks for. Keras comes before torch, because on the
# torch backend its layers are torch modules too.
LIBRARIES = {
    "keras": ("keras", "tensorflow"),
    "torch": ("torch",),
    "jax": ("jax", "jaxlib", "flax"),
    "onnx": ("onnx", "onnxruntime"),
    "numpy": ("numpy",),
}
ALIASES = {"tensorflow": "keras", "tf": "keras", "pytorch": "torch", "np": "numpy", "flax": "jax"}


@lru_cache(maxsize=None)
def named(name: str) -> Framework:
    name = ALIASES.get(name, name)
    if name not in LIBRARIES:
        raise UsageError(f"unknown framework {name!r}; {suggest(name, [*LIBRARIES, *ALIASES])}")
    require(LIBRARIES[name][0], name)
    return cast(Framework, importlib.import_module(f"{__name__}.{name}"))


def require(library: str, extra: str) -> None:
    if not importable(library):
        raise UsageError(
            f"{library} is not installed in {sys.executable}; it comes with the [{extra}] extra: "
            f"in a clone of pytest-parity, run `pip install '.[{extra}]'`"
        )


def installed(name: str) -> bool:
    return name in LIBRARIES and importable(LIBRARIES[name][0])


def importable(library: str) -> bool:
    if library in sys.modules:
        return sys.modules[library] is not None
    return importlib.util.find_spec(library) is not None


def active() -> list[Framework]:
    """The adapters whose framework is already imported. No value can belong to another."""
    return [
        named(name)
        for name, libraries in LIBRARIES.items()
        if any(sys.modules.get(library) for library in libraries) and installed(name)
    ]


def of_tensor(value: Any) -> Framework | None:
    if value is None or type(value) in (bool, int, float, str, tuple, list, dict):
        return None
    return next((each for each in active() if each.is_tensor(value)), None)


def of_model(value: Any) -> Framework | None:
    return next((each for each in active() if each.is_model(value)), None)


def of_function(function: Any) -> Framework | None:
    """The framework that defines a function such as `torch.relu`, or that compiled it."""
    if isinstance(function, np.ufunc):
        return named("numpy")
    modules = (getattr(each, "__module__", None) or "" for each in (type(function), function))
    libraries = [module.partition(".")[0] for module in modules]
    names = (name for library in libraries for name, its in LIBRARIES.items() if library in its)
    return next((named(name) for name in names if installed(name)), None)


def is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or of_tensor(value) is not None


def export(value: Any) -> Tensor:
    """Any framework's tensor, or plain numbers, as a neutral tensor."""
    if isinstance(value, Tensor):
        return value
    framework = of_tensor(value)
    return framework.export(value) if framework else Tensor.of(value)


@contextmanager
def running(wide: str | None = None) -> Iterator[None]:
    """Inference in every active framework, since one function may use several."""
    with ExitStack() as stack:
        for framework in active():
            stack.enter_context(framework.running(wide))
        yield


@contextmanager
def keeping_rng() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        for framework in active():
            stack.enter_context(framework.keeping_rng())
        yield
