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
    found = []
    for layer in structure.layers(model):
        module, parent = modules[layer.path], modules.get(layer.path.rpartition(".")[0])
        if isinstance(module, torch.jit.ScriptModule):
            outermost = not layer.path or not isinstance(parent, torch.jit.ScriptModule)
            layer = _scripted(layer, module, outermost)
        elif isinstance(vars(module).get("_ty"), str):  # what it was before torch.export
            library, _, name = module._ty.rpartition(".")
            stock = library.startswith("torch.nn.")
            layer = replace(layer, type=name, kind=_kind(name) if stock else "other")
        elif _packed(module):
            weights = tuple(
                Weight(join(layer.path, role), role, tuple(value.shape), "float32", trainable=False)
                for role, value in _packed(module).items()
            )
            stored = (
                {STORED_AS: "int8"} if any(w.is_quantized for w in _packed(module).values()) else {}
            )
            layer = replace(
                layer,
                kind=_kind(layer.type),
                weights=weights,
                settings={**layer.settings, **stored},
            )
        found.append(layer)
    settings = dict(found[0].settings)
    if any(map(_is_compiled, modules.values())):
        settings["unobserved"] = "when compiled by torch.compile"
    if any(map(_is_quantised, modules.values())):
        settings["quantised"] = settings["rounds_activations"] = True
    return [replace(found[0], settings=settings), *found[1:]]


def _kind(name: str) -> str:
    return next((kind for start, kind in _KINDS.items() if name.startswith(start)), "other")


def _scripted(layer: Layer, module: Any, outermost: bool) -> Layer:
    name = getattr(module, "original_name", layer.type)
    return replace(
        layer,
        type=name,
        kind=_kind(name) if hasattr(nn, name) else "other",
        settings={"opaque": "TorchScript runs outside Python"} if outermost else {},
        source=None,
        fed_by=None,
    )


def _is_compiled(module: Any) -> bool:
    own = vars(module)
    wrapped = hasattr(own.get("forward"), "_torchdynamo_orig_callable")
    return wrapped or own.get("_compiled_call_impl") is not None


def _is_quantised(module: Any) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return ".quantized." in module._c._type().qualified_name()
    own = (each for each in module._parameters.values() if each is not None)
    integers = any(each.dtype in (torch.int8, torch.uint8) for each in own)
    return integers or ".quantized." in type(module).__module__


def _packed(module: Any) -> dict[str, Any]:
    """The weights that a quantised layer keeps outside its parameters."""
    if ".quantized." not in type(module).__module__:
        return {}
    with unmoded():
        if hasattr(module, "get_weight"):  # a recurrent layer
            found = {**module.get_weight(), **module.get_bias()}
        else:
            getters = {role: getattr(module, role, None) for role in ("weight", "bias")}
            found = {role: getter() for role, getter in getters.items() if callable(getter)}
    return {role: value for role, value in found.items() if value is not None}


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
