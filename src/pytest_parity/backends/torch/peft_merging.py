"""A PEFT model as the plain model that computes the same, so that its weights can be compared.

A run reads only some rows of a table, and in 16 bits it cannot tell a small adapter from rounding.
But PEFT's merge is what a port is suspected of, so it is not taken on trust. Each layer is merged
apart from any that it is tied to, and only if it then computes what it did before.
"""

from __future__ import annotations

import copy
import warnings
from typing import Any, Iterator

import torch
from torch import nn

from .loading import same_draws

_MARK = "_parity_had_an_adapter"
# A merged layer may be this far from the adapted one, relative to its output, in float32. Rounding
# gives about 1e-6, and a base in 8 bits gives 1e-3.
_AS_BEFORE = 1e-5
_TRIAL_ROWS = 4
# Of the rows of a table, so many are looked up at once.
_ROWS_AT_ONCE = 4096


def had_an_adapter(model: Any) -> bool:
    return _MARK in vars(model)


def merged_copy(model: Any) -> Any:
    """The user's model stays as it is. The copy shares all the weights that no adapter changes."""
    shared = {id(buffer): buffer for buffer in model.buffers()}
    shared.update({id(w): nn.Parameter(w.data, w.requires_grad) for w in _plain_weights(model)})
    try:
        twin = copy.deepcopy(model, shared)
    except Exception:  # it holds something that cannot be copied, such as a lock
        return model
    merged = merge_in_place(twin)
    return model if merged is twin else merged


def _plain_weights(model: Any) -> Iterator[Any]:
    return (weight for weight in model.parameters() if type(weight) is nn.Parameter)


def merge_in_place(model: Any) -> Any:
    """Its base model, or the `PeftModel` itself if a part of the adapter cannot be merged."""
    config = model.active_peft_config
    if config.is_prompt_learning or getattr(config, "is_adaption_prompt", False):
        return model
    base = model.get_base_model()
    for parent, name in list(_adapted_layers(base)):
        plain = _merged(parent._modules[name])
        if plain is None:
            return model
        parent._modules[name] = plain
    if _is_no_longer_tied(base):
        base.config.tie_word_embeddings = False
    for weight in base.parameters():  # PEFT froze them, and a frozen table counts as computed
        weight.requires_grad_(weight.is_floating_point())
    vars(base).pop("peft_config", None)
    vars(base)[_MARK] = True
    return base


def _adapted_layers(module: Any) -> Iterator[tuple[Any, str]]:
    """The outermost of PEFT's modules, each as its parent and its name there."""
    for name, child in module._modules.items():
        if child is None:
            continue
        if any(kind.__module__.startswith("peft.") for kind in type(child).__mro__):
            yield module, name
        else:
            yield from _adapted_layers(child)


def _is_no_longer_tied(model: Any) -> bool:
    if not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return False
    head = model.get_output_embeddings()
    return head is not None and head.weight is not model.get_input_embeddings().weight


def _merged(layer: Any) -> Any:
    """A new plain layer, or None if none is shown to compute the same."""
    if hasattr(layer, "modules_to_save"):
        return _saved_whole(layer)
    try:
        with torch.no_grad(), same_draws(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _unloaded(layer) if _merges_truly(layer) else None
    except Exception:  # each kind of adapter refuses in its own way
        return None


def _saved_whole(layer: Any) -> Any:
    """The copy of a module that was trained in full, if that is the one that runs."""
    active = [name for name in layer.active_adapters if name in layer.modules_to_save]
    if layer.disable_adapters or len(active) != 1:
        return None
    module = layer.modules_to_save[active[0]]
    is_plain = not type(module).__module__.startswith("peft.")
    return module if is_plain and not list(_adapted_layers(module)) else None


def _unloaded(layer: Any) -> Any:
    """As `merge_and_unload` would leave it, to the last bit."""
    twin = copy.deepcopy(layer)
    if hasattr(twin, "unload_and_optionally_merge_module"):
        return twin.unload_and_optionally_merge_module(
            merge=True, safe_merge=False, adapter_names=None
        )
    twin.merge()
    return twin.get_base_layer()


def _merges_truly(layer: Any) -> bool:
    adapted = copy.deepcopy(layer).float()
    merged = _unloaded(adapted)
    for trial in _trial_inputs(merged):
        expected = adapted(trial)
        if not (merged(trial) - expected).norm() <= _AS_BEFORE * expected.norm():
            return False
    return True


def _trial_inputs(layer: Any) -> list[Any]:
    """Every id for a table, and random values for a layer that is linear in its input."""
    device = layer.weight.device
    if isinstance(layer, nn.Embedding):
        return list(torch.arange(len(layer.weight), device=device)[None].split(_ROWS_AT_ONCE, 1))
    if isinstance(layer, nn.modules.conv._ConvNd):
        sizes = [kernel * step for kernel, step in zip(layer.kernel_size, layer.dilation)]
        shape = [_TRIAL_ROWS, layer.in_channels, *sizes]
    else:  # GPT-2's Conv1D has its inputs on the first axis
        shape = [1, _TRIAL_ROWS, getattr(layer, "in_features", len(layer.weight))]
    return [torch.randn(shape).to(device)]
