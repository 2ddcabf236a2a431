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
from ..formats.hub_names import is_hub_name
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
        if not isinstance(text, str):
            raise UsageError(f"a spec is a string such as 'hf:NAME', not a {type(text).__name__}")
        scheme, target = _scheme_and_target(text)
        return cls(scheme, target, _checked_python(python), options or {})

    @property
    def kind(self) -> Scheme:
        return loaders.schemes()[self.scheme]

    def __str__(self) -> str:
        return f"{self.scheme}:{self.target}"

    @property
    def identity(self) -> tuple[Any, ...]:
        """Its repr is equal only for specs that load the same model, while their options live."""

        options = map_leaves(_value_or_identity, sorted(self.options.items()))
        return str(self), self.python, options

    def under(self, root: Path) -> Spec:
        """With its paths made absolute, taking relative ones from `root`."""
        python = None if self.python is None else _interpreter(self.python, root)
        return replace(self, target=self._target_under(root), python=python)

    def _target_under(self, root: Path) -> str:
        path = os.path.join(root, os.path.expanduser(self.target))
        if self.kind.on_hub and not os.path.isdir(path):
            if self.target.startswith((".", "/", "~")):  # no name on the hub starts so
                raise UsageError(f"{self}: there is no folder {path}; check the path")
            return self.target
        # A scheme that claims folders is offered those of the hub too, so it takes their names.
        if self.kind.claim and is_hub_name(self.target, Path(path)):
            return self.target
        return path if self.kind.is_path else self.target

    def load(self) -> tuple[Any, list[str]]:
        """The model, and what its loader warned of."""
        if self.python is None and not self.kind.isolated:
            model, messages = loaders.load(self.scheme, self.target, self.options)
        else:
            model, messages = self._load_in_a_worker()
        return self.naming(model), messages

    def _load_in_a_worker(self) -> tuple[Any, list[str]]:
        connection = Connection(self.python or sys.executable)
        try:
            model, messages = connection.request(
                "load", self.scheme, self.target, self.options, path="model"
            )
        except BaseException:
            connection.process.close()
            raise
        return model, messages

    def naming(self, model: Any) -> Any:
        """The model, which reports will now know by this spec."""
        with suppress(TypeError):  # it takes no weak reference
            weakref.finalize(model, _LOADED.pop, id(model), None)
            _LOADED[id(model)] = self
        return model


# The spec of each loaded model, by the model's id.
_LOADED: dict[int, Spec] = {}


def spec_of(model: Any) -> str:
    """With its options, but for secrets. Empty if the model was not loaded from a spec."""
    spec = _LOADED.get(id(model))
    if spec is None:
        return ""
    relative = str(spec).replace(f":{Path.cwd()}{os.sep}", ":")
    options = [f"{name}={value}" for name, value in options_of(model).items()]
    if not options:
        return relative
    return f"{relative} ({', '.join(options)})"


def options_of(model: Any) -> dict[str, str]:
    """Those that its loader was given, as text, but for secrets."""
    spec = _LOADED.get(id(model))
    options = spec.options if spec else {}
    return {name: f"{value!r:.60}" for name, value in options.items() if not is_secret(name, value)}


def _scheme_and_target(text: str) -> tuple[str, str]:
    known = [f"{scheme}:" for scheme in loaders.schemes()]
    if ":" not in text:
        raise UsageError(f"{text!r} is not a spec; start it with one of {', '.join(known)}")
    scheme, target = (part.strip() for part in text.split(":", 1))
    if scheme not in loaders.schemes():
        raise UsageError(f"{text!r} has an unknown scheme; {suggest(scheme + ':', known)}")
    if not _may_be_path(target):
        raise UsageError(f"{text!r} names no model; put its name or path after the colon")
    return scheme, target


def _checked_python(python: Any) -> str | None:
    if python is None:
        return None
    if isinstance(python, os.PathLike):
        python = os.fspath(python)
    if not isinstance(python, str) or not _may_be_path(python):
        raise UsageError(f"{python!r} names no interpreter; give the path of a Python")
    return python


def _value_or_identity(path: str, value: Any) -> Any:
    """An object's repr does not tell it from another: a large array's leaves most of it out."""
    if value is None or isinstance(value, (int, float, str, os.PathLike)):
        return value
    return type(value), id(value)


def _may_be_path(text: str) -> bool:
    try:
        return bool(text) and b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False


def _interpreter(python: str, root: Path) -> str:
    """`python` is an environment's folder, an interpreter's path, or a command on the PATH."""
    # Not resolved: a virtual environment's Python is a link that must be run by its own name.
    path = os.path.join(root, os.path.expanduser(python))
    commands = [os.path.join(path, "bin", "python"), path]
    if os.sep not in python:
        commands.append(python)
    for command in commands:
        interpreter = shutil.which(command)
        if interpreter:
            return interpreter
    raise UsageError(
        f"there is no Python interpreter at {path}; check the path, or build an environment "
        "with `parity env DIR PACKAGE...`"
    )


def load(spec: str, *, python: str | os.PathLike[str] | None = None, **options: Any) -> Any:
    """The model that `spec` names, in eval mode. Its loader may run code from the file.

    Args:
        spec: "hf:NAME", "fairseq:FILE", "keras:FILE", "onnx:FILE", "onnx:FOLDER", "mlx:FOLDER",
            "gguf:FILE", "trace:FOLDER", "py:module:factory", or a scheme that another package adds.
        python: Another interpreter to run it in. A proxy for it is then returned.
        options: For the loader, such as `dtype=` or `revision=`.

    Example:
        >>> load("py:torch.nn:Linear", in_features=8, out_features=4).training
        False
    """
    __tracebackhide__ = True
    model, messages = Spec.parse(spec, python, options).under(Path.cwd()).load()
    for message in messages:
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
