"""What a torch model would run on any input, to vouch for the parts that no input has reached."""

from __future__ import annotations

import dis
import enum
import inspect
import zlib
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Iterable, Iterator

import torch
from torch import nn

from ...core.settings import is_inert
from ..configs import fields_of
from ..reading_code import PassedOver, Reader, digest_of, package_of
from ..shipments import Code
from .tensors import export

_CONSTRUCTORS = ("__init__", "_init_weights", "init_weights", "post_init", "reset_parameters")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_KERNELS = ("_attn_implementation", "_experts_implementation")
_BOOKKEEPING = {*vars(nn.Module()), "name_or_path", "generation_config", "config", "_internal_dict"}
# torch's own layers read these only in training.
_FOR_TRAINING = ((nn.Embedding, "padding_idx"), (nn.modules.dropout._DropoutNd, "p"))
# A helper's attributes are followed so far, as an attention processor's are.
DEPTH = 3


def code_of(
    root: Any,
    parts: Iterable[Any] = (),
    machinery: Iterable[type] = (),
    passed_over: PassedOver = lambda function: (),
) -> Code:
    """`parts` are what a pipeline holds. `machinery` are a library's base classes.

    Those load, save and train every model, so a method of theirs counts only if it is called.
    """
    objects = [each for top in (root, *parts) for each in _objects_in(top)]
    classes = list(dict.fromkeys(kind for each in objects for kind in type(each).__mro__))
    bases = {kind for base in machinery for kind in base.__mro__}
    own = [kind for kind in classes if kind not in bases]
    attached = [function for each in objects for function in _attached_to(each)]
    packages = {*map(package_of, [*classes, *attached])} - {"torch", "builtins", "abc", "typing"}

    def is_apart(kind: type) -> bool:
        return issubclass(kind, nn.Module) or kind in classes or kind.__name__.endswith("Config")

    running, building = Reader(packages, is_apart, passed_over), Reader(packages, is_apart)
    for kind in own:
        for name, member in vars(kind).items():
            if name in _CONSTRUCTORS:
                building.read(member)
                building.names |= _arguments(member, used=True)
                # One that it takes and never uses is there for other code to read in its config.
                running.names |= _arguments(member, used=False)
            elif not isinstance(member, (str, list, tuple, dict)):
                running.read(member)
    running.read(*attached)
    configs = [vars(each)["config"] for each in objects if "config" in vars(each)]
    for reader in (running, building):
        _read_what_is_called(reader, [*bases, *map(type, configs)], configs)

    kernels = [getattr(config, name, None) for config in configs for name in _KERNELS]
    shared = _configs_in(top for top in (root, *parts))
    structure = [_state(each, running.names, shared, DEPTH) for each in objects]
    return Code(
        digest_of([running.digest, torch.__version__]),
        digest_of(structure),
        digest_of(kernels),
        tuple(filter(str.isidentifier, running.names)),
        tuple(filter(str.isidentifier, building.names)),
    )


def _objects_in(top: Any) -> list[Any]:
    return list(top.modules()) if isinstance(top, nn.Module) else [top]


def _attached_to(holder: Any) -> Iterator[Any]:
    """The functions that this one object was given: hooks, activations, or another `forward`."""
    attributes = vars(holder)
    hooks = (hook for name in _HOOKS for hook in attributes.get(name, {}).values())
    for value in (*attributes.values(), *hooks):
        while isinstance(value, (partial, MethodType)):
            value = value.func if isinstance(value, partial) else value.__func__
        if callable(value) and not isinstance(value, nn.Module):
            yield value if isinstance(value, (FunctionType, type)) else type(value)


def _arguments(constructor: Any, used: bool) -> set[str]:
    """diffusers hands a constructor its settings as arguments."""
    code = getattr(inspect.unwrap(constructor), "__code__", None)
    if code is None:
        return set()
    loaded = set(code.co_cellvars)
    for step in dis.get_instructions(code):
        if "LOAD_FAST" in step.opname:  # newer releases of Python load two at once
            loaded.update(step.argval if isinstance(step.argval, tuple) else [step.argval])
    arguments = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return arguments & loaded if used else arguments - loaded


def _read_what_is_called(reader: Reader, classes: list[type], configs: list[Any]) -> None:
    """The members of these classes that its code names, and the fields behind an alias."""
    members = [
        (name, member)
        for kind in dict.fromkeys(base for each in classes for base in each.__mro__)
        for name, member in vars(kind).items()
        if name not in _CONSTRUCTORS and not name.startswith("__")
        if not isinstance(member, (str, list, tuple, dict))
    ]
    aliases = [pair for each in configs for pair in getattr(each, "attribute_map", {}).items()]
    known = -1
    while len(reader.names) > known:
        known = len(reader.names)
        reader.read(*(member for name, member in members if name in reader.names))
        reader.names.update(field for alias, field in aliases if alias in reader.names)


def _configs_in(tops: Iterable[Any]) -> set[int]:
    """The configs whose fields are compared as settings, by identity."""
    waiting, found = [vars(top).get("config") for top in tops], set()
    while waiting:
        config = waiting.pop()
        found.add(id(config))
        inner = getattr(config, "__dict__", {}).values()
        waiting += [each for each in inner if type(each).__name__.endswith("Config")]
    return found


def _state(holder: Any, read: set[str], shared: set[int], depth: int) -> list[Any]:
    """Its class, and those of its attributes that a run may read."""
    attributes = vars(holder)
    is_stock = package_of(type(holder)) == "torch"
    unread = {name for kind, name in _FOR_TRAINING if isinstance(holder, kind)} | _BOOKKEEPING
    facts: list[Any] = [type(holder).__qualname__]
    for name, value in sorted(attributes.items()):
        is_read = name in read or name == "forward" or (is_stock and not name.startswith("_"))
        if is_read and name not in unread and not is_inert(name.lstrip("_")):
            facts.append((name, _described(value, read, shared, depth)))
    for table in ("_modules", "_parameters", "_buffers"):
        facts.append([name for name, each in attributes.get(table, {}).items() if each is not None])
    for table in _HOOKS:
        facts.append(_described(list(attributes.get(table, {}).values()), read, shared, depth))
    if "config" in attributes and id(attributes["config"]) not in shared:
        fields = fields_of(attributes["config"])
        facts.append([(name, table[key]) for name, table, key in fields if not is_inert(name)])
    return facts


def _described(value: Any, read: set[str], shared: set[int], depth: int) -> Any:
    """In a form that is equal in two interpreters."""
    if value is None or isinstance(value, (bool, int, float, str, enum.Enum)):
        return value
    if isinstance(value, nn.Module) or id(value) in shared or not depth:
        return None  # it is described in its own right
    if torch.is_tensor(value):
        return "meta" if value.is_meta else zlib.crc32(export(value).data.tobytes())
    if isinstance(value, partial):
        value = [value.func, value.args, value.keywords]
    if isinstance(value, dict):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, (list, tuple)):
        return [_described(each, read, shared, depth - 1) for each in value]
    if inspect.isroutine(value) or isinstance(value, type):
        closure = getattr(value, "__closure__", None) or ()
        held = [_described(cell.cell_contents, read, shared, depth - 1) for cell in closure]
        code = getattr(value, "__code__", None)
        literals = [each for each in code.co_consts if not inspect.iscode(each)] if code else []
        return getattr(value, "__qualname__", ""), code and code.co_code, literals, held
    if hasattr(value, "convert_tokens_to_ids"):
        return None  # a tokenizer is compared on texts, and by its own settings
    if hasattr(value, "__dict__") and not inspect.ismodule(value):
        return _state(value, read, shared, depth - 1)
    return type(value).__name__
