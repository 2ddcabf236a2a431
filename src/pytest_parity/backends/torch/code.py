"""What a torch model would run on any input, to vouch for the parts that no input has reached."""

from __future__ import annotations

import dis
import enum
import inspect
import zlib
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Iterable, Iterator

import torch
from torch import nn

from ...core.modules import ancestors
from ...core.settings import is_inert
from ..configs import fields_of
from ..reading_code import CodeReader, PassedOver, digest_of, package_of
from ..shipments import Code
from .tensors import export

_CONSTRUCTORS = ("__init__", "_init_weights", "init_weights", "post_init", "reset_parameters")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_KERNELS = ("_attn_implementation", "_experts_implementation")
_BOOKKEEPING = {*vars(nn.Module()), "name_or_path", "generation_config", "config", "_internal_dict"}
# torch's own layers read these only in training.
_FOR_TRAINING = ((nn.Embedding, "padding_idx"), (nn.modules.dropout._DropoutNd, "p"))
# Their code is not read. torch's is told apart by its version, and the others are Python's own.
_UNREAD_PACKAGES = {"torch", "builtins", "abc", "typing"}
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
    tops = [root, *parts]
    holders = [holder for top in tops for holder in _holders_in(top)]
    running, building = _read_code(holders, _with_bases(machinery), passed_over)
    state = _StateDescriber(running.names, _compared_configs(tops))
    structure = [state.of_holder(holder, DEPTH) for holder in holders]
    return Code(
        program=digest_of([running.digest, torch.__version__]),
        structure=digest_of(structure),
        kernels=digest_of(_chosen_kernels(holders)),
        read_in_runs=tuple(filter(str.isidentifier, running.names)),
        read_in_building=tuple(filter(str.isidentifier, building.names)),
        kernel_callers=None if len(tops) > 1 else _kernel_callers(root, _with_bases(machinery)),
    )


def _kernel_callers(root: Any, machinery: list[type]) -> tuple[str, ...] | None:
    """The innermost layers whose code asks which kernel is chosen. Outer ones only build masks."""
    if not isinstance(root, nn.Module):
        return None
    modules = dict(root.named_modules(remove_duplicate=False))
    # A layer learns of the choice from a config. One that holds none is told by one that does.
    kinds = {type(module) for module in modules.values() if _holds_a_config(module)}
    asking = {kind for kind in kinds if _asks_for_kernel(kind, machinery)}
    return _innermost([path for path, module in modules.items() if type(module) in asking])


def _innermost(paths: list[str]) -> tuple[str, ...]:
    outer = {above for path in paths for above in ancestors(path) if above != path}
    return tuple(path for path in paths if path not in outer)


def _holds_a_config(module: Any) -> bool:
    return any(type(value).__name__.endswith("Config") for value in vars(module).values())


def _asks_for_kernel(kind: type, machinery: list[type]) -> bool:
    """Its constructor counts too, since that may note the choice for later."""
    bases = [base for base in kind.__mro__ if base not in machinery]
    packages = set(map(package_of, bases)) - _UNREAD_PACKAGES
    reader = CodeReader(packages, is_apart=lambda other: True)
    reader.read(*(member for base in bases for member in vars(base).values()))
    return not reader.names.isdisjoint(_KERNELS)


def _holders_in(top: Any) -> list[Any]:
    """Every module of a model. A pipeline or a scheduler, which is no module, stands alone."""
    return list(top.modules()) if isinstance(top, nn.Module) else [top]


def _with_bases(classes: Iterable[type]) -> list[type]:
    return list(dict.fromkeys(base for kind in classes for base in kind.__mro__))


def _configs_of(holders: list[Any]) -> list[Any]:
    return [vars(holder)["config"] for holder in holders if "config" in vars(holder)]


def _chosen_kernels(holders: list[Any]) -> list[Any]:
    return [getattr(config, name, None) for config in _configs_of(holders) for name in _KERNELS]


def _read_code(
    holders: list[Any], machinery: list[type], passed_over: PassedOver
) -> tuple[CodeReader, CodeReader]:
    """One reader that has read all that a run may call, and one that has read the constructors."""
    classes = _with_bases(map(type, holders))
    attached = [function for holder in holders for function in _attached_to(holder)]
    packages = set(map(package_of, [*classes, *attached])) - _UNREAD_PACKAGES

    def is_apart(kind: type) -> bool:
        """The model's own classes are read below, and a config's only as far as it is called."""
        return issubclass(kind, nn.Module) or kind in classes or kind.__name__.endswith("Config")

    running = CodeReader(packages, is_apart, passed_over)
    building = CodeReader(packages, is_apart)
    for kind in classes:
        if kind not in machinery:
            _read_class(kind, running, building)
    running.read(*attached)
    for reader in (running, building):
        _read_what_is_called(reader, machinery, _configs_of(holders))
    return running, building


def _read_class(kind: type, running: CodeReader, building: CodeReader) -> None:
    for name, member in vars(kind).items():
        if name in _CONSTRUCTORS:
            building.read(member)
            used, unused = _arguments(member)
            building.names |= used
            # An argument that it never uses is there for other code to read in its config.
            running.names |= unused
        elif not _is_data(member):
            running.read(member)


def _is_data(member: Any) -> bool:
    return isinstance(member, (str, list, tuple, dict))


def _attached_to(holder: Any) -> Iterator[Any]:
    """The functions that this one object was given: hooks, activations, or another `forward`."""
    attributes = vars(holder)
    values = list(attributes.values())
    for table in _HOOKS:
        values += attributes.get(table, {}).values()
    for value in map(_unbound, values):
        if isinstance(value, (FunctionType, type)):
            yield value
        elif callable(value) and not isinstance(value, nn.Module):
            yield type(value)


def _unbound(value: Any) -> Any:
    while isinstance(value, (partial, MethodType)):
        value = value.func if isinstance(value, partial) else value.__func__
    return value


def _arguments(constructor: Any) -> tuple[set[str], set[str]]:
    """Those that it uses, and the rest. diffusers hands a constructor its settings as arguments."""
    code = getattr(inspect.unwrap(constructor), "__code__", None)
    if code is None:
        return set(), set()
    loaded = set(code.co_cellvars)
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" not in instruction.opname:
            continue
        if isinstance(instruction.argval, tuple):  # newer releases of Python load two at once
            loaded.update(instruction.argval)
        else:
            loaded.add(instruction.argval)
    arguments = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return arguments & loaded, arguments - loaded


def _read_what_is_called(reader: CodeReader, machinery: list[type], configs: list[Any]) -> None:
    """The methods of the machinery and of the configs that the code read so far names.

    Each may name others, so this goes on until no new name turns up.
    """
    methods = list(_methods_of([*machinery, *map(type, configs)]))
    aliases = [pair for config in configs for pair in getattr(config, "attribute_map", {}).items()]
    while True:
        names_before = len(reader.names)
        reader.read(*(method for name, method in methods if name in reader.names))
        # To read an alias, as GPT-2's `hidden_size`, is to read the field behind it, `n_embd`.
        reader.names.update(field for alias, field in aliases if alias in reader.names)
        if len(reader.names) <= names_before:
            return


def _methods_of(classes: list[type]) -> Iterator[tuple[str, Any]]:
    for kind in _with_bases(classes):
        for name, member in vars(kind).items():
            is_special = name in _CONSTRUCTORS or name.startswith("__")
            if not is_special and not _is_data(member):
                yield name, member


def _compared_configs(tops: list[Any]) -> set[int]:
    """The configs whose fields are compared as settings, by identity."""
    waiting = [vars(top).get("config") for top in tops]
    identities = set()
    while waiting:
        config = waiting.pop()
        identities.add(id(config))
        fields = getattr(config, "__dict__", {}).values()
        waiting += [field for field in fields if type(field).__name__.endswith("Config")]
    return identities


@dataclass(frozen=True)
class _StateDescriber:
    """Describes what the constructors made, in a form that is equal in two interpreters."""

    names_read: set[str]  # all that the code of a run mentions
    compared_configs: set[int]

    def of_holder(self, holder: Any, depth: int) -> list[Any]:
        """Its class, and those of its attributes that a run may read."""
        attributes = vars(holder)
        facts: list[Any] = [type(holder).__qualname__]
        for name in self._readable(holder):
            facts.append((name, self._of_value(attributes[name], depth)))
        for table in ("_modules", "_parameters", "_buffers"):
            facts.append(_names_in(attributes.get(table, {})))
        for table in _HOOKS:
            hooks = list(attributes.get(table, {}).values())
            facts.append(self._of_value(hooks, depth))
        if "config" in attributes and id(attributes["config"]) not in self.compared_configs:
            facts.append(_settings_in(attributes["config"]))
        return facts

    def _readable(self, holder: Any) -> Iterator[str]:
        # torch's own code is not read, so any public attribute of its layers may count.
        is_stock = package_of(type(holder)) == "torch"
        for_training = {name for kind, name in _FOR_TRAINING if isinstance(holder, kind)}
        for name in sorted(vars(holder)):
            if name in _BOOKKEEPING or name in for_training or is_inert(name.lstrip("_")):
                continue
            is_public = not name.startswith("_")
            if name in self.names_read or name == "forward" or (is_stock and is_public):
                yield name

    def _of_value(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, (bool, int, float, str, enum.Enum)):
            return value
        if isinstance(value, nn.Module) or id(value) in self.compared_configs:
            return None  # it is described in its own right
        if depth == 0:
            return None
        if torch.is_tensor(value):
            return _checksum(value)
        if isinstance(value, (partial, dict, list, tuple)):
            return [self._of_value(item, depth - 1) for item in _items_in(value)]
        return self._of_object(value, depth)

    def _of_object(self, value: Any, depth: int) -> Any:
        if inspect.isroutine(value) or isinstance(value, type):
            return self._of_function(value, depth)
        if hasattr(value, "convert_tokens_to_ids"):
            return None  # a tokenizer is compared on texts, and by its own settings
        if hasattr(value, "__dict__") and not inspect.ismodule(value):
            return self.of_holder(value, depth - 1)
        return type(value).__name__

    def _of_function(self, function: Any, depth: int) -> tuple[Any, ...]:
        name = getattr(function, "__qualname__", "")
        cells = getattr(function, "__closure__", None) or ()
        closed_over = [self._of_value(cell.cell_contents, depth - 1) for cell in cells]
        code = getattr(function, "__code__", None)
        if code is None:
            return name, None, [], closed_over
        literals = [constant for constant in code.co_consts if not inspect.iscode(constant)]
        return name, code.co_code, literals, closed_over


def _names_in(table: Any) -> list[str]:
    return [name for name, value in table.items() if value is not None]


def _settings_in(config: Any) -> list[tuple[str, Any]]:
    return [(field.name, field.value) for field in fields_of(config) if not is_inert(field.name)]


def _checksum(tensor: Any) -> int | str:
    return "meta" if tensor.is_meta else zlib.crc32(export(tensor).data.tobytes())


def _items_in(container: Any) -> Iterable[Any]:
    if isinstance(container, partial):
        return [container.func, container.args, container.keywords]
    if isinstance(container, dict):
        return sorted(container.items(), key=lambda item: str(item[0]))
    return list(container)
