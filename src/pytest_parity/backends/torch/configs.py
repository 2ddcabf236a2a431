"""A module that was built from its `config`, as transformers' are, built again with a change."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from ..configs import fields_of, set_field


def config(model: Any) -> dict[str, Any]:
    return {field.name: field.value for field in fields_of(getattr(model, "config", None))}


def reconfigured(model: Any, name: str, value: Any) -> Any:
    try:
        rebuilt = _built_hollow(model, name, value)
        weights = model.state_dict()
        rebuilt.load_state_dict(weights, assign=True)
    except Exception:  # the setting is refused, or it changes the weights
        return None if "config" in vars(model) else _with_inner_reconfigured(model, name, value)
    # The buffers that no checkpoint holds were computed anew, on the CPU and in the default dtype.
    old_buffers = dict(model.named_buffers())
    for path, buffer in rebuilt.named_buffers():
        if path in old_buffers and path not in weights:
            buffer.data = buffer.to(old_buffers[path].device, old_buffers[path].dtype)
    return rebuilt.train(model.training)


def _with_inner_reconfigured(model: Any, name: str, value: Any) -> Any:
    """For a module that shows the config of one that it holds, as a sentence embedder does."""
    if "forward" in vars(model):  # which is bound to the old one, as under torch.compile
        return None
    for path, child in model.named_children():
        if getattr(child, "config", None) is getattr(model, "config", ()):
            inner = reconfigured(child, name, value)
            twin = copy.copy(model)
            twin._modules = {**model._modules, path: inner}
            return None if inner is None else twin
    return None


def _built_hollow(model: Any, name: str, value: Any) -> Any:
    """With one setting changed, and with parameters that take no memory."""
    if isinstance(model.config, dict):  # as diffusers' are
        changed = copy.deepcopy(dict(model.config))
        changed.pop("_use_default_values", None)  # which would put the default back
        build = model.from_config
    else:
        changed = copy.deepcopy(model.config)
        build = type(model)
    set_field(changed, name, value)
    with nn.modules.module.register_module_parameter_registration_hook(_hollow):
        return build(changed)


def _hollow(module: Any, role: str, weight: Any) -> Any:
    return None if weight is None else nn.Parameter(weight.to("meta"), weight.requires_grad)
