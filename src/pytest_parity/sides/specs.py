"""Specs such as "hf:facebook/wav2vec2-base-960h", and loading the models that they name."""

from __future__ import annotations

import os
import shutil
import sys
import warnings
import weakref
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..backends import loaders
from ..backends.protocol import Scheme
from ..core.secrets import is_secret
from ..core.trees import map_leaves
from ..errors import UsageError, suggest
from .connection import Connection
from .proxy import Proxy, remote_of


@dataclass(frozen=True)
class Spec:
    scheme: str
    target: str
    python: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: Any, python: Any = None, options: dict[str, Any] | None = None) -> Spec:
        known = [f"{scheme}:" for scheme in loaders.schemes()]
        if not isinstance(text, str):
            raise UsageError(f"a spec is a string such as 'hf:NAME', not a {type(text).__name__}")
        scheme, colon, target = (part.strip() for part in text.partition(":"))
        if not colon:
            raise UsageError(f"{text!r} is not a spec; start it with one of {', '.join(known)}")
        if scheme not in loaders.schemes():
            raise UsageError(f"{text!r} has an unknown scheme; {suggest(scheme + ':', known)}")
        if not _may_be_path(target):
            raise UsageError(f"{text!r} names no model; put its name or path after the colon")
        if isinstance(python, os.PathLike):
            python = os.fspath(python)
        if python is not None and not (isinstance(python, str) and _may_be_path(python)):
            raise UsageError(f"{python!r} names no interpreter; give the path of a Python")
        return cls(scheme, target, python, options or {})

    @property
    def kind(self) -> Scheme:
        return loaders.schemes()[self.scheme]

    def __str__(self) -> str:
        return f"{self.scheme}:{self.target}"

    @property
    def identity(self) -> tuple[Any, ...]:
        """Its repr is equal only for specs that load the same model, while their options live."""

        def exact(path: str, value: Any) -> Any:  # a large array's repr leaves most of it out
            plain = value is None or isinstance(value, (int, float, str, os.PathLike))
            return value if plain else (type(value), id(value))

        return str(self), self.python, map_leaves(exact, sorted(self.options.items()))

    def under(self, root: Path) -> Spec:
        """With its paths made absolute, taking relative ones from `root`."""
        python = None if self.python is None else _interpreter(self.python, root)
        path = os.path.join(root, os.path.expanduser(self.target))
        on_hub = self.kind.on_hub and not os.path.isdir(path)
        if on_hub and self.target.startswith((".", "/", "~")):
            raise UsageError(f"{self}: there is no folder {path}; check the path")
        target = self.target if on_hub or not self.kind.is_path else path
        return replace(self, target=target, python=python)

    def load(self) -> tuple[Any, list[str]]:
        """The model, and what its loader warned of."""
        model, said = self._load()
        return self.naming(model), said

    def naming(self, model: Any) -> Any:
        """The model, which reports will now know by this spec."""
        with suppress(TypeError):  # it takes no weak reference
            weakref.finalize(model, _LOADED.pop, id(model), None)
            _LOADED[id(model)] = self
        return model

    def _load(self) -> tuple[Any, list[str]]:
        if self.python is None and not self.kind.isolated:
            return loaders.load(self.scheme, self.target, self.options)
        connection = Connection(self.python or sys.executable)
        try:
            model, said = connection.request(
                "load", self.scheme, self.target, self.options, path="model"
            )
        except BaseException:
            connection.process.close()
            raise
        return model, said


_LOADED: dict[int, Spec] = {}


def spec_of(model: Any) -> str:
    """With its options, but for secrets. Empty if the model was not loaded from a spec."""
    if (spec := _LOADED.get(id(model))) is None:
        return ""
    plain = (item for item in spec.options.items() if not is_secret(*item))
    options = ", ".join(f"{name}={value!r:.60}" for name, value in plain)
    return str(spec).replace(f":{Path.cwd()}{os.sep}", ":") + f" ({options})" * bool(options)


def _may_be_path(text: str) -> bool:
    try:
        return bool(text) and b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False


def _interpreter(python: str, root: Path) -> str:
    # Not resolved: a virtual environment's Python is a link that must be run by its own name.
    path = os.path.join(root, os.path.expanduser(python))
    found = shutil.which(os.path.join(path, "bin", "python")) or shutil.which(path)
    found = found or (None if os.sep in python else shutil.which(python))
    if not found:
        raise UsageError(
            f"there is no Python interpreter at {path}; check the path, or build an environment "
            "with `parity env DIR PACKAGE...`"
        )
    return found


def load(spec: str, *, python: str | os.PathLike[str] | None = None, **options: Any) -> Any:
    """The model that `spec` names, in eval mode. Its loader may run code from the file.

    Args:
        spec: "hf:NAME", "fairseq:FILE", "keras:FILE", "onnx:FILE", "mlx:FOLDER", "gguf:FILE",
            "trace:FOLDER", "py:module:factory", or a scheme that another package adds.
        python: Another interpreter to run it in. A proxy for it is then returned.
        options: For the loader, such as `dtype=` or `revision=`.

    Example:
        >>> load("py:torch.nn:Linear", in_features=8, out_features=4).training
        False
    """
    __tracebackhide__ = True
    model, said = Spec.parse(spec, python, options).under(Path.cwd()).load()
    for message in said:
        warnings.warn(message, stacklevel=2)
    return model


def unload(model: Any) -> None:
    """End the worker behind a proxy now, not when the last reference to it goes."""
    if isinstance(model, Proxy):
        channel = remote_of(model).channel
        if isinstance(channel, Connection):
            channel.process.close()


def is_alive(model: Any) -> bool:
    return not isinstance(model, Proxy) or remote_of(model).channel.alive
