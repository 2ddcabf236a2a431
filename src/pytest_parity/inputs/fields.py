"""One given input, read as tokens, masks and floats, with the axes that may have other sizes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import backends
from ..core.roles import Role, role_of
from ..core.tensors import Array, option_values
from ..core.trees import leaves
from ..errors import UsageError
from ..sides.inputs import Inputs

IDS: tuple[Role, ...] = ("tokens", "target")
FLOATS: tuple[Role, ...] = ("image", "waveform", "features")
MASKS: tuple[Role, ...] = ("mask", "padding")
COMPANIONS: tuple[Role, ...] = (*MASKS, "types", "positions")


@dataclass(frozen=True, eq=False)
class Field:
    path: str
    role: Role
    values: Array
    dtype: str


@dataclass(frozen=True, eq=False)
class Axis:
    """A size that several fields share, as ids and their mask do. The first field leads."""

    size: int
    places: dict[Field, int]
    label: str = ""  # what tells it from the others of its unit
    real: Array | None = None  # of a padded input, by row and position

    @property
    def main(self) -> Field:
        return next(iter(self.places))

    @property
    def unit(self) -> str:
        units = {"tokens": "token", "target": "target token", "waveform": "sample"}
        return units.get(self.main.role, "pixel" if self.main.role == "image" else "step")

    def having(self, *roles: Role) -> list[Field]:
        return [field for field in self.places if field.role in roles]


@dataclass(frozen=True)
class Given:
    inputs: Inputs
    fields: tuple[Field, ...]
    rows: int  # 0 with no batch axis
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, inputs: Inputs, mask: Any = None) -> Given:
        """`mask`, the user's, may be all that shows where the padding is."""
        found = leaves((inputs.args, inputs.kwargs)).items()
        tensors = {path: backends.export(each) for path, each in found if backends.is_tensor(each)}
        fields = [
            Field(path, role_of(path, t.dtype, t.shape), t.values(), t.dtype)
            for path, t in tensors.items()
            if t.size
        ]
        fields = [replace(f, role=_by_values(f, fields[:n], fields)) for n, f in enumerate(fields)]
        mains = [field for field in fields if field.role in (*IDS, *FLOATS)]
        rows = next((len(field.values) for field in mains if field.values.ndim > 1), 0)
        axes = [_with_real(axis, fields, rows, mask) for axis in _axes(fields, mains, rows)]
        return cls(inputs, tuple(fields), rows, tuple(axes))

    def having(self, *roles: Role) -> list[Field]:
        return [field for field in self.fields if field.role in roles]

    def is_batched(self, field: Field) -> bool:
        return bool(field.values.shape[:1] == (self.rows,))

    def lone_numbers(self) -> list[Field]:
        """One for the input or for each row, as a timestep or a label is."""
        others = (field for field in self.having("other") if field.dtype != "bool")
        return [f for f in others if f.values.ndim < 2 and f.values.size in (1, self.rows)]

    def lengths_of(self, axis: Axis) -> list[Field]:
        return _lengths_of(axis, self.having("lengths"))

    def require_some(self) -> None:
        if not self.axes:
            raise UsageError(
                "no input is a tensor of token ids or floats, so no others can be made from it; "
                "give the model's own tensors as inputs=, with a tokenizer's work already done"
            )


def _by_values(field: Field, earlier: list[Field], every: list[Field]) -> Role:
    """An argument with no telling name shows its role beside the others."""
    values = field.values
    others = [each.values for each in every if each is not field]
    if field.role in FLOATS and values.ndim == 1 and any(each.ndim > 1 for each in others):
        return "other"  # one number for each row, such as a noise level
    if field.role in MASKS:
        if not np.isin(values, (0, 1)).all():
            return "other"  # an additive mask
        full = (values != 0).all(axis=-1).any(), (values == 0).all(axis=-1).any()
        return "mask" if full[0] else "padding" if full[1] else field.role
    sources = [each.values.shape for each in earlier if each.role in (*IDS, *FLOATS)]
    apart = sources and values.ndim == 2 and all(values.shape[1] not in s[1:] for s in sources)
    if field.role == "tokens" and apart:
        return "target"  # a second sequence, of its own length
    if field.role not in ("tokens", "features"):
        return field.role
    if values.ndim == 1 and (wide := [e for e in others if e.ndim > 1 and len(e) == len(values)]):
        return "lengths" if any(values.max() in each.shape[1:] for each in wide) else "other"
    shapes = (each.values.shape for each in earlier)
    if values.ndim > 2 or not any(
        s[0] == len(values) and values.shape[-1] in s for s in shapes if s
    ):
        return field.role
    if np.isin(values, (0, 1)).all():
        # A row of segments starts with 0. So does one that is padded on the left, but not all do.
        return "mask" if values[..., 0].any() else "types" if field.role == "tokens" else "other"
    return "positions" if field.role == "tokens" and (np.diff(values) == 1).all() else field.role


def _free_axes(field: Field, rows: int) -> dict[int, str]:
    shape = field.values.shape
    if field.role in IDS or len(shape) <= 2:
        return {len(shape) - 1: ""}
    if field.role == "image":
        last = shape[-1] < shape[-3]
        return {len(shape) - 2 - last: "high", len(shape) - 1 - last: "wide"}
    return {axis: f"on axis {axis}" for axis in (1, 2) if shape[axis] > 1}


def _axes(fields: list[Field], mains: list[Field], rows: int) -> list[Axis]:
    axes: dict[tuple[int, int, bool], Axis] = {}
    for field in mains:
        for index, label in _free_axes(field, rows).items():
            size = field.values.shape[index]
            key = size, index, field.role == "target"
            axes.setdefault(key, Axis(size, {}, label)).places[field] = index
    for field in (field for field in fields if field.role in COMPANIONS):
        fitting = [axis for axis in axes.values() if axis.size == field.values.shape[-1]]
        fitting.sort(key=lambda axis: (axis.main.role == "target") != ("decoder" in field.path))
        for axis in fitting[:1]:
            axis.places[field] = field.values.ndim - 1
    return list(axes.values())


def _lengths_of(axis: Axis, fields: list[Field]) -> list[Field]:
    fits = (f for f in fields if f.role == "lengths" and f.values.max() == axis.size)
    return [] if axis.main.role in ("target", "image") else list(fits)


def _with_real(axis: Axis, fields: list[Field], rows: int, mask: Any) -> Axis:
    shape, real = (rows, axis.size), None
    for field in _lengths_of(axis, fields):
        real = np.arange(axis.size) < field.values.reshape(-1, 1)
    if backends.is_tensor(mask) and axis.main.role in IDS:
        given = option_values(mask, backends.export) != 0
        real = given if given.shape == shape else real
    for field in axis.having(*MASKS):
        real = (field.values != 0) == (field.role == "mask")
    if real is None or real.shape != shape or real.all() or not real.any(axis=1).all():
        return axis
    return replace(axis, real=real)
