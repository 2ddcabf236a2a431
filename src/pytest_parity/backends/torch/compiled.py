"""What compiling or quantising does to the layers and weights of a torch module."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ContextManager

import torch
from torch import nn

from ...core.modules import STORED_AS, Layer, Weight, join
from ...core.tensors import Tensor
from ..introspection import patched
from . import structure
from .tensors import borrow, export, unmoded

# A scripted or quantised layer keeps the name of its class, but is no longer an instance of it.
_KINDS = {
    "Linear": "dense", "ConvTranspose": "conv-transpose", "Conv1d": "conv", "Conv2d": "conv",
    "Conv3d": "conv", "Embedding": "embedding", "BatchNorm": "batch-norm", "LayerNorm": "norm",
    "LSTM": "lstm", "GRU": "gru",
}  # fmt: skip


def eagerly() -> ContextManager[Any]:
    """Leave out torch.compile, whose graphs hold no modules to look at."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    if hasattr(getattr(torch, "compiler", None), "set_stance"):
        stance: ContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance
    # Before torch 2.6, a compiled function hands its frames to the compiler through this one.
    frames = torch._dynamo.eval_frame
    name = "_maybe_set_eval_frame" if hasattr(frames, "_maybe_set_eval_frame") else "set_eval_frame"
    return patched(frames, name, lambda callback: None)


def layers(model: Any) -> list[Layer]:
    modules = dict(structure.modules(model))
    root, *inner = [_as_it_runs(layer, modules) for layer in structure.layers(model)]
    settings = dict(root.settings)
    if any(map(_is_compiled, modules.values())):
        settings["unobserved"] = "when compiled by torch.compile"
    if any(map(_is_quantised, modules.values())):
        settings["quantised"] = settings["rounds_activations"] = True
    return [replace(root, settings=settings), *inner]


def _as_it_runs(layer: Layer, modules: dict[str, Any]) -> Layer:
    module = modules[layer.path]
    if isinstance(module, torch.jit.ScriptModule):
        parent = modules.get(layer.path.rpartition(".")[0])
        is_outermost = not layer.path or not isinstance(parent, torch.jit.ScriptModule)
        return _scripted(layer, module, is_outermost)
    class_before_export = vars(module).get("_ty")
    if isinstance(class_before_export, str):
        return _exported(layer, class_before_export)
    packed = _packed(module)
    return _with_packed_weights(layer, packed) if packed else layer


def _exported(layer: Layer, original_class: str) -> Layer:
    library, _, name = original_class.rpartition(".")
    is_stock = library.startswith("torch.nn.")
    return replace(layer, type=name, kind=_kind(name) if is_stock else "other")


def _with_packed_weights(layer: Layer, packed: dict[str, Any]) -> Layer:
    weights = tuple(
        Weight(join(layer.path, role), role, tuple(weight.shape), "float32", trainable=False)
        for role, weight in packed.items()
    )
    settings = dict(layer.settings)
    if any(weight.is_quantized for weight in packed.values()):
        settings[STORED_AS] = "int8"
    return replace(layer, kind=_kind(layer.type), weights=weights, settings=settings)


def _kind(name: str) -> str:
    return next((kind for start, kind in _KINDS.items() if name.startswith(start)), "other")


def _scripted(layer: Layer, module: Any, is_outermost: bool) -> Layer:
    name = getattr(module, "original_name", layer.type)
    return replace(
        layer,
        type=name,
        kind=_kind(name) if hasattr(nn, name) else "other",
        settings={"opaque": "TorchScript runs outside Python"} if is_outermost else {},
        source=None,
        fed_by=None,
    )


def _is_compiled(module: Any) -> bool:
    attributes = vars(module)
    is_wrapped = hasattr(attributes.get("forward"), "_torchdynamo_orig_callable")
    return is_wrapped or attributes.get("_compiled_call_impl") is not None


def _is_quantised(module: Any) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return ".quantized." in module._c._type().qualified_name()
    dtypes = [weight.dtype for weight in module._parameters.values() if weight is not None]
    return torch.int8 in dtypes or torch.uint8 in dtypes or ".quantized." in type(module).__module__


def _packed(module: Any) -> dict[str, Any]:
    """The weights that a quantised layer keeps outside its parameters."""
    if ".quantized." not in type(module).__module__:
        return {}
    with unmoded():
        if hasattr(module, "get_weight"):  # a recurrent layer
            weights = {**module.get_weight(), **module.get_bias()}
        else:
            getters = {role: getattr(module, role, None) for role in ("weight", "bias")}
            weights = {role: getter() for role, getter in getters.items() if callable(getter)}
    return {role: value for role, value in weights.items() if value is not None}


def read(model: Any, name: str) -> Tensor:
    path, _, role = name.rpartition(".")
    packed = _packed(structure.find(model, path))
    return export(packed[role]) if role in packed else structure.read(model, name)


def write(model: Any, name: str, tensor: Tensor) -> None:
    path, _, role = name.rpartition(".")
    module = structure.find(model, path)
    packed = _packed(module)
    if role not in packed:
        structure.write(model, name, tensor)
        return
    with unmoded():
        packed[role] = _on_grid(packed[role], borrow(tensor).float().contiguous().clone())
        if hasattr(module, "get_weight"):
            module.set_weight_bias(packed)
        elif hasattr(module, "set_weight"):
            module.set_weight(packed["weight"])
        else:
            module.set_weight_bias(packed["weight"], packed.get("bias"))


def _on_grid(old: Any, values: Any) -> Any:
    if not old.is_quantized:
        return values
    if old.qscheme() == torch.per_tensor_affine:
        return torch.quantize_per_tensor(values, old.q_scale(), old.q_zero_point(), old.dtype)
    grid = old.q_per_channel_scales(), old.q_per_channel_zero_points(), old.q_per_channel_axis()
    return torch.quantize_per_channel(values, *grid, old.dtype)
