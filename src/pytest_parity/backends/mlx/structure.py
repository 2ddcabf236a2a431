"""The layers and weights of an MLX module, which is a dict of its arrays and children."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterator, NamedTuple

import mlx.core as mx
from mlx import nn

from ...core.modules import STORED_AS, Layer, Weight, join
from ...core.tensors import Tensor
from ..dataflow import Flow
from ..introspection import settings_of, source_of
from . import quantised
from .tensors import dtype_name, exactly, export

_KINDS = (
    ((nn.Linear, nn.QuantizedLinear, nn.QQLinear), "dense"),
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


class ModuleEntry(NamedTuple):
    """Where an array or a module is held: in a module, or in a list or a dict of one."""

    role: str
    holder: Any
    key: Any

    @property
    def value(self) -> Any:
        # Not `holder[key]`, which a run in float64 widens.
        return self.holder.get(self.key) if is_model(self.holder) else self.holder[self.key]

    def put(self, value: Any) -> None:
        self.holder[self.key] = value


def is_model(value: Any) -> bool:
    return isinstance(value, nn.Module)


def _entries(holder: Any, prefix: str = "") -> Iterator[ModuleEntry]:
    items = holder.items() if isinstance(holder, dict) else enumerate(holder)
    for key, value in items:
        role = join(prefix, str(key))
        if isinstance(value, (mx.array, nn.Module)):
            yield ModuleEntry(role, holder, key)
        elif isinstance(value, (dict, list)):
            yield from _entries(value, role)


def modules(model: Any) -> dict[str, Any]:
    """Each once, parents first, in the order of declaration."""
    by_identity: dict[int, tuple[str, Any]] = {}

    def visit(path: str, module: Any) -> None:
        by_identity[id(module)] = path, module
        for entry in _entries(module):
            if is_model(entry.value) and id(entry.value) not in by_identity:
                visit(join(path, entry.role), entry.value)

    visit("", model)
    return dict(by_identity.values())


def arrays(module: Any) -> list[ModuleEntry]:
    return [entry for entry in _entries(module) if not is_model(entry.value)]


def every_array(model: Any) -> dict[str, ModuleEntry]:
    return {
        join(path, entry.role): entry
        for path, module in modules(model).items()
        for entry in arrays(module)
    }


def layers(model: Any) -> list[Layer]:
    by_path = modules(model)
    weighted = {id(module): path for path, module in by_path.items() if arrays(module)}
    fed_by = _MlxFlow(weighted).run(model)
    first_names: dict[int, str] = {}
    root, *inner = [
        Layer(
            path=path,
            type=type(module).__name__,
            kind=next((kind for types, kind in _KINDS if isinstance(module, types)), "other"),
            weights=tuple(_weights(path, module, first_names)),
            settings=_settings(module),
            training=module.training,
            source=source_of(type(module).__call__),
            fed_by=fed_by.get(path),
        )
        for path, module in by_path.items()
    ]
    if any(map(quantised.is_packed, by_path.values())):
        root = replace(root, settings={**root.settings, "quantised": True})
    return [root, *inner]


def _settings(module: Any) -> dict[str, Any]:
    settings = settings_of({**vars(module), **module})
    if quantised.is_packed(module):
        settings[STORED_AS] = quantised.stored_as(module)
        settings["fixed_quantiser"] = True
    return {name: value for name, value in settings.items() if not name.startswith("_")}


def _weights(path: str, module: Any, first_names: dict[int, str]) -> Iterator[Weight]:
    is_packed = quantised.is_packed(module)
    for entry in arrays(module):
        role, array = entry.role, entry.value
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


def find(model: Any, name: str) -> ModuleEntry:
    *parts, last = name.split(".")
    holder = model
    for part in parts:
        holder = holder[_key_in(holder, part)]
    return ModuleEntry(last, holder, _key_in(holder, last))


def _key_in(holder: Any, part: str) -> str | int:
    return part if isinstance(holder, dict) else int(part)


def _is_packed(entry: ModuleEntry) -> bool:
    return entry.role == "weight" and is_model(entry.holder) and quantised.is_packed(entry.holder)


def read(model: Any, name: str) -> Tensor:
    entry = find(model, name)
    return export(quantised.unpacked(entry.holder) if _is_packed(entry) else entry.value)


def quantise(model: Any, name: str, rows: Tensor) -> Tensor:
    return export(quantised.rounded(find(model, name).holder, mx.array(rows.values())))


def write(model: Any, name: str, tensor: Tensor) -> None:
    """Into the array itself, so that every layer that holds it follows."""
    entry = find(model, name)
    if _is_packed(entry):
        entry.value[...] = quantised.packed(entry.holder, tensor.values())
    else:
        entry.value[...] = exactly(tensor, entry.value.dtype)
    mx.eval(entry.value)
    for snapshot in SNAPSHOTS:
        if id(entry.value) in snapshot:
            snapshot[id(entry.value)] = mx.array(entry.value)


class _MlxFlow(Flow):
    method = "__call__"

    def weighted(self, layer: Any) -> list[str] | None:
        if not is_model(layer):
            return None
        return self.paths_among(modules(layer).values())

    def built_in(self, layer: Any, inputs: frozenset[str]) -> Any:
        if type(layer).__call__ is not nn.Sequential.__call__:
            return None
        return self.in_turn(layer.layers, inputs)
