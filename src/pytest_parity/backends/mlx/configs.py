"""A module that was built from a dataclass in its `args`, as mlx-lm's are, built again."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from ..configs import fields_of
from .quantised import is_packed
from .structure import every_array, find, modules


def arguments_of(model: Any) -> Any:
    found = (getattr(model, name, None) for name in ("args", "config"))
    return next(filter(dataclasses.is_dataclass, found), None)


def config(model: Any) -> dict[str, Any]:
    """None stands for a value that the model works out, such as the size of a head."""
    every = ((name, table[key]) for name, table, key in fields_of(arguments_of(model)))
    return {name: value for name, value in every if value is not None}


def reconfigured(model: Any, name: str, value: Any) -> Any:
    changed = copy.deepcopy(arguments_of(model))
    for table, key in [(table, key) for own, table, key in fields_of(changed) if own == name]:
        table[key] = value
    try:
        new = type(model)(changed)  # which allocates nothing until it is run
    except Exception:  # the setting is refused
        return None
    for path, module in modules(model).items():
        if is_packed(module):
            place = find(new, path)
            place.holder[place.key] = module
    old, places = (
        {name: place for name, place in every_array(each).items() if place.role[0] != "_"}
        for each in (model, new)
    )
    if {n: p.value.shape for n, p in old.items()} != {n: p.value.shape for n, p in places.items()}:
        return None
    for own, place in places.items():
        place.holder[place.key] = old[own].value
    return new.train(model.training)
