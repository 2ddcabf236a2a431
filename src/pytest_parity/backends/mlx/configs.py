"""A module that was built from a dataclass in its `args`, as mlx-lm's are, built again."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from ..configs import fields_of, set_field
from .quantised import is_packed
from .structure import ModuleEntry, every_array, find, modules


def arguments_of(model: Any) -> Any:
    holders = (getattr(model, name, None) for name in ("args", "config"))
    return next(filter(dataclasses.is_dataclass, holders), None)


def config(model: Any) -> dict[str, Any]:
    """None stands for a value that the model works out, such as the size of a head."""
    fields = fields_of(arguments_of(model))
    return {field.name: field.value for field in fields if field.value is not None}


def reconfigured(model: Any, name: str, value: Any) -> Any:
    changed = copy.deepcopy(arguments_of(model))
    set_field(changed, name, value)
    try:
        rebuilt = type(model)(changed)  # which allocates nothing until it is run
    except Exception:  # the setting is refused
        return None
    for path, module in modules(model).items():
        if is_packed(module):  # it was built anew with floats
            find(rebuilt, path).put(module)
    old, new = _saved_arrays(model), _saved_arrays(rebuilt)
    if _shapes(old) != _shapes(new):
        return None
    for path, entry in new.items():
        entry.put(old[path].value)
    return rebuilt.train(model.training)


def _saved_arrays(model: Any) -> dict[str, ModuleEntry]:
    """A private one is a table that the model computes, perhaps from the changed setting."""
    entries = every_array(model).items()
    return {name: entry for name, entry in entries if not entry.role.startswith("_")}


def _shapes(entries: dict[str, ModuleEntry]) -> dict[str, Any]:
    return {name: entry.value.shape for name, entry in entries.items()}
