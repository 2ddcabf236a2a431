"""Builds the model that a spec names, with that framework's own loader."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
import tempfile
from typing import Any, Iterable

from .. import backends
from ..core import memory
from ..core.store import budget_bytes, trim_heap
from ..errors import UsageError, suggest
from .protocol import Scheme

IF_TRUSTED = "if you trust it, give the option trust_remote_code=True, or --trust-remote-code"
NAME_THE_INTERPRETER = (
    "name it with --reference-python or --candidate-python, reference_python= in the marker, or "
    "python= to load()"
)


def schemes() -> dict[str, Scheme]:
    by_name: dict[str, Scheme] = {}
    for backend in backends.declared().values():
        by_name.update(backend.schemes)
    in_order = dict(sorted(by_name.items()))
    in_order["py"] = Scheme(f"{__name__}:from_factory", is_path=False)  # it belongs to no backend
    return in_order


def load(scheme: str, target: str, options: dict[str, Any]) -> tuple[Any, list[str]]:
    """The model in eval mode, and anything that the user should be warned of."""
    warnings: list[str] = []
    held_before = memory.held()
    with backends.keeping_rng():
        loader = resolve(schemes()[scheme].loader)
        model = loader(target, dict(options), warnings)
    adapter = backends.of_model(model)
    if adapter and callable(getattr(model, "eval", None)):
        model.eval()
    model_bytes = memory.held() - held_before
    if adapter and _leaves_no_room_for_another(model_bytes):
        adapter.spill(model)
        trim_heap()
        # Not every backend can move weights to a file, so see whether half of the memory came back.
        was_spilled = memory.held() - held_before < model_bytes // 2
        if was_spilled:
            warnings.append(
                f"{scheme}:{target} takes {model_bytes / 2**30:.1f} GB and two would not fit in "
                f"memory, so its weights are read from a file in {tempfile.gettempdir()}"
            )
    return model, warnings


def _leaves_no_room_for_another(model_bytes: int) -> bool:
    """Whether the other side, likely as large, would not fit beside the check's memory budget."""
    room = memory.available()
    if room is None:
        return False
    is_large = model_bytes > budget_bytes()
    return is_large and room < model_bytes + budget_bytes()


def resolve(target: str) -> Any:
    """The object that "package.module:name" names."""
    module_name, _, name = target.partition(":")
    if not name or not all(module_name.split(".")):
        raise UsageError(f"py:{target} names no function; write py:package.module:function")
    try:
        holder = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"py:{target}: {sys.executable} has no module {error.name!r}; check the spelling, "
            "and install it there or put its folder on the path"
        ) from None
    for part in name.split("."):
        if not hasattr(holder, part):
            public = [member for member in dir(holder) if not member.startswith("_")]
            raise UsageError(f"py:{target}: there is no {part!r}; {suggest(part, public)}")
        holder = getattr(holder, part)
    return holder


def check_options(spec: str, options: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for option in options:
        if option not in known:
            remedy = suggest(option, known) if known else "it takes none"
            raise UsageError(f"{spec}: unknown option {option!r}; {remedy}")


def require_file(spec: str, path: str) -> None:
    if not os.path.exists(path):
        raise UsageError(f"{spec}: there is no file {os.path.abspath(path)}; check the path")


def from_factory(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    factory = resolve(target)
    if backends.of_model(factory) or not callable(factory):
        raise UsageError(f"py:{target} is not a factory; name a function that returns the model")
    _check_call(f"py:{target}", factory, options)
    model = factory(**options)
    if model is None:
        raise UsageError(f"py:{target} returned None; make it return the model")
    return model


def _check_call(spec: str, factory: Any, options: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(factory)
    except ValueError:  # a function in C need not have one
        return
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        check_options(spec, options, signature.parameters)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise UsageError(f"{spec} cannot be called ({error}); give it as an option") from None


def untrusted_pickle(target: str, spec: str) -> UsageError:
    """For a bare name. To write the `spec` in its place is to say that the files are trusted."""
    return UsageError(
        f"{target} is loaded by unpickling, which may run code from it; if you trust it, write "
        f"{spec}"
    )


def some(names: Iterable[str]) -> str:
    """The first five in sorted order, and a count of the rest."""
    listed = sorted(names)
    shown, others = ", ".join(listed[:5]), len(listed[5:])
    return f"{shown} and {others} more" if others else shown
