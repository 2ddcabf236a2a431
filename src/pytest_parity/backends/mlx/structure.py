"""The layers and weights of an MLX module, which is a dict of its arrays and children."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

import mlx.core as mx
from mlx import nn

from ...core.modules import STORED_AS, Layer, Weight, join
from ...core.tensors import Tensor
from ..dataflow import Flow
from ..flow_values import sources
from ..introspection import settings_of, source_of
from . import quantised
from .tensors import dtype_name, exactly, export

_KINDS = (
    ((nn.Linear, nn.QuantizedLinear), "dense"),
    ((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), "conv-transpose"),
    ((nn.Conv1d, nn.Conv2d, nn.Conv3d), "conv"),
    ((nn.Embedding, nn.QuantizedEmbedding), "embedding"),
    (nn.BatchNorm, "batch-norm"),
    ((nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.InstanceNorm), "norm"),
    (nn.LSTM, "lstm"),
    (nn.GRU, "gru"),
    (nn.RNN, "rnn"),
)
_STATISTICS = ("running_mean", "running_var")
# What `keeping_state` will put back, by each array's id. Our own writes are meant to stay.
SNAPSHOTS: list[dict[int, Any]] = []


class Place(NamedTuple):
    """Where an array or a module is held: in a module, or in a list or a dict of one."""

    role: str
    holder: Any
    key: Any

    @property
    def value(self) -> Any:
        # Not `holder[key]`, which a run in float64 widens.
        return self.holder.get(self.key) if is_model(self.holder) else self.holder[self.key]


def is_model(value: Any) -> bool:
    return isinstance(value, nn.Module)


def _places(holder: Any, prefix: str = "") -> Iterator[Place]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        role = join(prefix, str(key))
        if isinstance(value, (mx.array, nn.Module)):
            yield Place(role, holder, key)
        elif isinstance(value, (dict, list)):
            yield from _places(value, role)


def modules(model: Any) -> dict[str, Any]:
    """Each once, parents first, in the order of declaration."""
    found: dict[int, tuple[str, Any]] = {}

    def visit(path: str, module: Any) -> None:
        found[id(module)] = path, module
        for place in _places(module):
            if is_model(place.value) and id(place.value) not in found:
                visit(join(path, place.role), place.value)

    visit("", model)
    return dict(found.values())


def arrays(module: Any) -> list[Place]:
    return [place for place in _places(module) if not is_model(place.value)]


def every_array(model: Any) -> dict[str, Place]:
    held = modules(model).items()
    return {join(path, place.role): place for path, module in held for place in arrays(module)}


def layers(model: Any) -> list[Layer]:
    every = modules(model)
    first_names: dict[int, str] = {}
    fed_by = _Wiring({id(each): path for path, each in every.items() if arrays(each)}).run(model)
    whole = {"quantised": True} if any(map(quantised.is_packed, every.values())) else {}
    return [
        Layer(
            path=path,
            type=type(module).__name__,
            kind=next((kind for types, kind in _KINDS if isinstance(module, types)), "other"),
            weights=tuple(_weights(path, module, first_names)),
            settings={**_settings(module), **({} if path else whole)},
            training=module.training,
            source=source_of(type(module).__call__),
            fed_by=fed_by.get(path),
        )
        for path, module in every.items()
    ]


def _settings(module: Any) -> dict[str, Any]:
    found = settings_of({**vars(module), **module})
    if quantised.is_packed(module):
        found[STORED_AS] = f"{module.mode} {module.bits}-bit"
        found["fixed_quantiser"] = True
    return {name: value for name, value in found.items() if not name.startswith("_")}


def _weights(path: str, module: Any, first_names: dict[int, str]) -> Iterator[Weight]:
    is_packed = quantised.is_packed(module)
    for place in arrays(module):
        role, array = place.role, place.value
        if is_packed and role in quantised.GRID:
            continue
        name, private = join(path, role), role.startswith("_")
        first = first_names.setdefault(id(array), name)
        unpack = is_packed and role == "weight"
        yield Weight(
            name=name,
            role=role,
            shape=quantised.shape_of(module) if unpack else tuple(array.shape),
            dtype="float32" if unpack else dtype_name(array),
            buffer=private or role in _STATISTICS,
            trainable=not private and role.partition(".")[0] not in module._no_grad,
            persistent=not private,
            tied_to=None if first == name else first,
        )


def saved_names(model: Any) -> dict[str, str]:
    return {w.name: w.first_name for layer in layers(model) for w in layer.weights if w.persistent}


def find(model: Any, name: str) -> Place:
    *parts, last = name.split(".")
    for part in parts:
        model = model[part if isinstance(model, dict) else int(part)]
    return Place(last, model, last if isinstance(model, dict) else int(last))


def _is_packed(place: Place) -> bool:
    return place.role == "weight" and is_model(place.holder) and quantised.is_packed(place.holder)


def read(model: Any, name: str) -> Tensor:
    place = find(model, name)
    return export(quantised.unpacked(place.holder) if _is_packed(place) else place.value)


def quantise(model: Any, name: str, rows: Tensor) -> Tensor:
    return export(quantised.rounded(find(model, name).holder, mx.array(rows.values())))


def write(model: Any, name: str, tensor: Tensor) -> None:
    """Into the array itself, so that every layer that holds it follows."""
    place = find(model, name)
    if _is_packed(place):
        place.value[...] = quantised.packed(place.holder, tensor.values())
    else:
        place.value[...] = exactly(tensor, place.value.dtype)
    mx.eval(place.value)
    for snapshot in (each for each in SNAPSHOTS if id(place.value) in each):
        snapshot[id(place.value)] = mx.array(place.value)


class _Wiring(Flow):
    method = "__call__"

    def weighted(self, layer: Any) -> list[str] | None:
        if not is_model(layer):
            return None
        return [self.paths[id(each)] for each in modules(layer).values() if id(each) in self.paths]

    def built_in(self, layer: Any, inputs: frozenset[str]) -> Any:
        if type(layer).__call__ is not nn.Sequential.__call__:
            return None
        for child in layer.layers:
            inputs = sources([self.apply(child, [inputs])])
        return inputs
