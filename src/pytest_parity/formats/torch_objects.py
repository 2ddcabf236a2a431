"""What `torch.save` pickles, as a tree: modules, and the other objects around the tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .checkpoint import Entry, Unread
from .pickled_arrays import as_number, is_array
from .pickles import Pickled
from .torch_tensors import (
    Storage,
    TorchTensors,
    fields_of,
    is_torch_tensor,
    torch_function,
    unwrapped,
)

_MEMBERS = ("_parameters", "_buffers", "_modules")


@dataclass(frozen=True)
class Ready:
    """A tensor among pickled objects that was read some other way."""

    read: Callable[[str], list[Entry | Unread]]


@dataclass(frozen=True)
class TorchObjects:
    """The `Tree` of one pickle."""

    path: Path
    storage: Callable[[str], Storage]

    def is_tensor(self, node: Any) -> bool:
        return is_torch_tensor(node) or is_array(node) or type(node) is Ready

    def is_module(self, node: Any) -> bool:
        scripted = isinstance(node, Pickled) and node.name.startswith("__torch__.")
        return scripted or _is_eager_module(node)

    def scalar(self, node: Any) -> Any:
        return as_number(node)

    def children(self, node: Any) -> dict[Any, Any] | None:
        if isinstance(node, (list, tuple)):
            return dict(enumerate(node))
        if isinstance(node, dict):
            return node
        if _is_eager_module(node):
            return self._members(node)
        return _parts(node) if isinstance(node, Pickled) else None

    def attributes(self, node: Any) -> dict[Any, Any]:
        if _is_eager_module(node):
            return _without(node.state, _MEMBERS)
        if isinstance(node, Pickled) and node.items:
            return _without(fields_of(node.state), ("_metadata",))  # a state dict's versions
        if self.is_tensor(node):
            _, attributes = unwrapped(node)
            return attributes
        return {}

    def read(self, name: str, tensor: Any) -> list[Entry | Unread]:
        if isinstance(tensor, Ready):
            return tensor.read(name)
        return TorchTensors(self.path, self.storage).read(name, tensor)

    def _members(self, module: Pickled) -> dict[Any, Any]:
        """Under the names that `state_dict` gives them."""
        members = {}
        for group in _MEMBERS:
            members.update(self.children(module.state.get(group)) or {})
        for name, value in module.state.items():
            # A quantised layer keeps its weights in such an object, and not as parameters.
            if torch_function(value) == "ScriptObject":
                members[name] = value
        return members


def _is_eager_module(node: Any) -> bool:
    return isinstance(node, Pickled) and isinstance(node.state, dict) and "_modules" in node.state


def _parts(node: Pickled) -> dict[Any, Any]:
    """Any other object, a tensor subclass too, is compared as all that it is built from."""
    inner, attributes = unwrapped(node)
    args = inner.args if isinstance(inner.args, (list, tuple)) else ()
    if node.items:  # these may be numbered too, so its arguments get other names
        named_args = {f"args.{index}": arg for index, arg in enumerate(args)}
        return {**named_args, **attributes, **node.items}
    return {**dict(enumerate(args)), **attributes, **fields_of(inner.state)}


def _without(fields: dict[Any, Any], names: tuple[str, ...]) -> dict[Any, Any]:
    return {name: value for name, value in fields.items() if name not in names}
