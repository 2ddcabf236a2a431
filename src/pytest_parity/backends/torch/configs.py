"""A module that was built from its `config`, as transformers' are, built again with a change."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from ..configs import fields_of


def config(model: Any) -> dict[str, Any]:
    fields = fields_of(getattr(model, "config", None))
    return {name: table[key] for name, table, key in fields}


def reconfigured(model: Any, name: str, value: Any) -> Any:
    def hollow(module: Any, role: str, weight: Any) -> Any:
        return None if weight is None else nn.Parameter(weight.to("meta"), weight.requires_grad)

    try:
        by_keywords = isinstance(model.config, dict)  # as diffusers' are
        changed = copy.deepcopy(dict(model.config) if by_keywords else model.config)
        for table, key in [(table, key) for own, table, key in fields_of(changed) if own == name]:
            table[key] = value
        if by_keywords:
            changed.pop("_use_default_values", None)  # which would put the default back
        with nn.modules.module.register_module_parameter_registration_hook(hollow):
            new = (model.from_config if by_keywords else type(model))(changed)
        old = model.state_dict()
        new.load_state_dict(old, assign=True)
    except Exception:  # the setting is refused, or it changes the weights
        return None
    tables = dict(model.named_buffers())
    for path, table in new.named_buffers():
        if path in tables and path not in old:
            table.data = table.to(tables[path].device, tables[path].dtype)
    return new.train(model.training)
