"""The layers and weights of a torch module, and which layer feeds which."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterable, Iterator

from torch import nn

from ...core.modules import Layer, Weight, join
from ...core.tensors import HALF, Tensor
from ..dataflow import Flow
from ..interrupts import undoing
from ..introspection import commonest, settings_of, source_of
from ..protocol import Offloaded
from .large import read_offloaded, write_offloaded
from .tensors import borrow, dtype_name, export, is_plain, unmoded, writing
from .writes import unwatched

_KINDS = (
    (nn.Linear, "dense"),
    (nn.modules.conv._ConvTransposeNd, "conv-transpose"),
    (nn.modules.conv._ConvNd, "conv"),
    (nn.Embedding, "embedding"),
    (nn.modules.batchnorm._BatchNorm, "batch-norm"),
    ((nn.LayerNorm, nn.GroupNorm, nn.modules.instancenorm._InstanceNorm), "norm"),
    (getattr(nn, "RMSNorm", ()), "norm"),
    ((nn.LSTM, nn.LSTMCell), "lstm"),
    ((nn.GRU, nn.GRUCell), "gru"),
    ((nn.RNN, nn.RNNCell), "rnn"),
)
_BOOKKEEPING = frozenset(vars(nn.Module())) | {"_is_hf_initialized"}


def is_model(value: Any) -> bool:
    return isinstance(value, nn.Module)


def holding(models: dict[str, Any]) -> Any:
    pipeline = type("Pipeline", (nn.Module,), {"forward": None})()
    pipeline.training = False
    pipeline._modules.update({name.replace(".", "_"): model for name, model in models.items()})
    return pipeline


def modules(model: Any) -> Iterator[tuple[str, Any]]:
    """Every submodule once. Those that only compute a weight count as part of its layer."""
    for path, module in model.named_modules():
        if "parametrizations" not in path.split("."):
            yield path, module


def precision(model: Any) -> str | None:
    floats = [weight for weight in _not_kept_wide(model) if weight.is_floating_point()]
    built = [weight for weight in floats if not nn.parameter.is_lazy(weight)]
    by_size = commonest((dtype_name(weight.dtype), weight.numel()) for weight in built)
    # One large table that is kept in float32 does not make the products around it float32.
    by_count = commonest((dtype_name(weight.dtype), 1) for weight in built if weight.dim() > 1)
    return by_count if by_count in HALF else by_size


def _not_kept_wide(model: Any) -> list[Any]:
    """Without the parts that transformers always loads in float32, unless that is all."""
    kept = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    others = [w for name, w in model.named_parameters() if kept.isdisjoint(name.split("."))]
    return others or list(model.parameters())


def layers(model: Any) -> list[Layer]:
    first_names: dict[int, str] = {}
    fed_by = _TorchFlow(modules(model)).run(model)
    return [
        Layer(
            path=path,
            type=type(module).__name__,
            kind=_kind(module),
            weights=tuple(_weights(path, module, first_names)),
            settings=_settings(module),
            training=bool(getattr(module, "training", False)),
            source=source_of(vars(module).get("forward") or getattr(type(module), "forward", None)),
            fed_by=fed_by.get(path),
        )
        for path, module in modules(model)
    ]


def _kind(module: Any) -> str:
    return next((kind for types, kind in _KINDS if isinstance(module, types)), "other")


def _settings(module: Any) -> dict[str, Any]:
    attributes = vars(module).items()
    return settings_of({name: value for name, value in attributes if name not in _BOOKKEEPING})


def _without_none(table: Any) -> dict[str, Any]:
    return {role: value for role, value in table.items() if value is not None}


def _weights(path: str, module: Any, first_names: dict[int, str]) -> Iterator[Weight]:
    parameters = _without_none(module._parameters)
    buffers = _without_none(module._buffers)
    if "parametrizations" in module._modules:
        parameters.update(module.parametrizations.named_parameters("parametrizations"))
        buffers.update(module.parametrizations.named_buffers("parametrizations"))
    for role, value in {**parameters, **buffers}.items():
        if nn.parameter.is_lazy(value):  # it has no shape until the first call
            continue
        name = join(path, role)
        first = first_names.setdefault(id(value), name)
        yield Weight(
            name=name,
            role=role,
            shape=tuple(value.shape),
            dtype=dtype_name(value.dtype),
            buffer=role in buffers,
            trainable=bool(value.requires_grad),
            persistent=role not in getattr(module, "_non_persistent_buffers_set", ()),
            tied_to=None if first == name else first,
        )


def loose_tensors(model: Any) -> dict[str, Tensor]:
    tensors = {}
    for path, module in modules(model):
        for role, value in vars(module).items():
            if is_plain(value) and not _is_derived(module, role, value):
                tensors[join(path, role)] = export(value)
    return tensors


def _is_derived(module: Any, role: str, value: Any) -> bool:
    """Left by a run, or made anew for each, as weight norm makes `weight` of `weight_v`."""
    has_sources = any(name.startswith(f"{role}_") for name in module._parameters)
    return has_sources or value.grad_fn is not None


def find(model: Any, name: str) -> Any:
    """The submodule or weight with this dotted name."""
    for part in filter(None, name.split(".")):
        model = model._modules[part] if part in model._modules else getattr(model, part)
    return model


def read(model: Any, name: str) -> Tensor:
    weight = find(model, name)
    if weight.is_meta:
        weight = read_offloaded(model, name, weight)
    if weight is None:
        raise Offloaded(f"{name!r} is on the meta device, so it has no values; load it on another")
    return export(weight)


def write(model: Any, name: str, tensor: Tensor) -> None:
    weight = find(model, name)
    if weight.is_meta:
        write_offloaded(model, weight, tensor.copy())
        return
    with unmoded(), unwatched():
        memory = weight.data  # which leaves the version that a snapshot goes by
        with writing(memory):
            memory.copy_(borrow(tensor))


@contextmanager
def widened(model: Any) -> Iterator[None]:
    seen: set[int] = set()
    with undoing() as undo:
        for table, name, weight in _weights_with_values(model):
            is_tied = id(weight) in seen and weight.is_floating_point()
            seen.add(id(weight))
            if dtype_name(weight.dtype) in HALF:
                stand_in = weight.detach().float()
            elif is_tied:
                stand_in = weight.detach().clone()
            else:
                continue
            if isinstance(weight, nn.Parameter):
                stand_in = nn.Parameter(stand_in, weight.requires_grad)
            undo.callback(table.__setitem__, name, weight)
            table[name] = stand_in
        yield


def _weights_with_values(model: Any) -> Iterator[tuple[Any, str, Any]]:
    """Each with the table that holds it, and its name there."""
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, weight in list(table.items()):
                if is_plain(weight) and not nn.parameter.is_lazy(weight):
                    yield table, name, weight


class _TorchFlow(Flow):
    method = "forward"

    def __init__(self, modules: Iterable[tuple[str, Any]]) -> None:
        super().__init__({id(module): path for path, module in modules if _has_weights(module)})

    def weighted(self, layer: Any) -> list[str] | None:
        if not isinstance(layer, nn.Module):
            return None
        return self.paths_among(layer.modules())

    def built_in(self, layer: Any, inputs: frozenset[str]) -> Any:
        if type(layer).forward is nn.MultiheadAttention.forward:  # it never calls out_proj
            return self.apply(layer.out_proj, [self.record(self.paths[id(layer)], inputs)])
        if type(layer).forward is nn.Sequential.forward:
            return self.in_turn(layer, inputs)
        return None


def _has_weights(module: Any) -> bool:
    if "parametrizations" in module._modules or _without_none(module._parameters):
        return True
    return "running_mean" in _without_none(module._buffers)  # a batch norm with no gain or bias
