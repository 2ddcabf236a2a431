"""One given input, read as tokens, masks and floats, with the axes that may have other sizes."""

from __future__ import annotations

from collections.abc import Sequence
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
# A model works on its main inputs. A companion has a value for each position of one of them.
MAINS: tuple[Role, ...] = (*IDS, *FLOATS)
COMPANIONS: tuple[Role, ...] = (*MASKS, "types", "positions")
_UNITS = {"tokens": "token", "target": "target token", "waveform": "sample", "image": "pixel"}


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
    places: dict[Field, int]  # which axis of each field it is
    label: str = ""  # what tells it from the others of its unit
    real: Array | None = None  # of a padded input, by row and position

    @property
    def main(self) -> Field:
        return next(iter(self.places))

    @property
    def unit(self) -> str:
        return _UNITS.get(self.main.role, "step")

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
        by_name = _fields_of(inputs)
        fields = [replace(field, role=_role_by_values(field, by_name)) for field in by_name]
        rows = _count_rows(fields)
        axes = [_with_padding(axis, fields, rows, mask) for axis in _axes(fields)]
        return cls(inputs, tuple(fields), rows, tuple(axes))

    def having(self, *roles: Role) -> list[Field]:
        return [field for field in self.fields if field.role in roles]

    def is_batched(self, field: Field) -> bool:
        return bool(field.values.shape[:1] == (self.rows,))

    def lone_numbers(self) -> list[Field]:
        """One for the input or for each row, as a timestep or a label is."""
        numbers = [field for field in self.having("other") if field.dtype != "bool"]
        flat = [field for field in numbers if field.values.ndim < 2]
        return [field for field in flat if field.values.size in (1, self.rows)]

    def lengths_of(self, axis: Axis) -> list[Field]:
        return _lengths_of(axis, self.fields)

    def require_some(self) -> None:
        if not self.axes:
            raise UsageError(
                "no input is a tensor of token ids or floats, so no others can be made from it; "
                "give the model's own tensors as inputs=, with a tokenizer's work already done"
            )


def _fields_of(inputs: Inputs) -> list[Field]:
    """Each with the role that its name, dtype and shape suggest."""
    fields = []
    for path, leaf in leaves((inputs.args, inputs.kwargs)).items():
        if not backends.is_tensor(leaf):
            continue
        tensor = backends.export(leaf)
        if tensor.size:
            role = role_of(path, tensor.dtype, tensor.shape)
            fields.append(Field(path, role, tensor.values(), tensor.dtype))
    return fields


def _role_by_values(field: Field, fields: list[Field]) -> Role:
    """A positional argument has no telling name, but shows its role beside the others."""
    if field.role in MASKS:
        return _role_of_mask(field)
    if field.values.ndim == 1:
        matrices = [other.values for other in fields if other.values.ndim > 1]
        if role := _role_of_vector(field, matrices):
            return role
    earlier = fields[: fields.index(field)]
    if field.role == "tokens" and _is_second_sequence(field, earlier):
        return "target"
    if field.role in ("tokens", "features") and _may_be_companion(field, earlier):
        return _role_of_companion(field)
    return field.role


def _role_of_mask(field: Field) -> Role:
    """The longest row of a batch has no padding, so it shows which value means a real position."""
    values = field.values
    if not _is_binary(values):
        return "other"  # an additive mask
    if (values != 0).all(axis=-1).any():
        return "mask"
    if (values == 0).all(axis=-1).any():
        return "padding"
    return field.role


def _role_of_vector(field: Field, matrices: list[Array]) -> Role | None:
    """Beside a batch, a vector holds one number for each row."""
    if field.role in FLOATS and matrices:
        return "other"  # such as a noise level
    batches = [matrix for matrix in matrices if len(matrix) == len(field.values)]
    if field.role != "tokens" or not batches:
        return None
    longest = field.values.max()
    fills_an_axis = any(longest in batch.shape[1:] for batch in batches)
    return "lengths" if fills_an_axis else "other"


def _is_second_sequence(field: Field, earlier: list[Field]) -> bool:
    """It has a length of its own, as a decoder's tokens have beside an encoder's input."""
    shapes = [other.values.shape for other in earlier if other.role in MAINS]
    if not shapes or field.values.ndim != 2:
        return False
    length = field.values.shape[1]
    return all(length not in shape[1:] for shape in shapes)


def _may_be_companion(field: Field, earlier: list[Field]) -> bool:
    """It has the rows and the length of an earlier input."""
    if field.values.ndim > 2:
        return False
    rows, length = field.values.shape[0], field.values.shape[-1]
    shapes = (other.values.shape for other in earlier)
    return any(shape[:1] == (rows,) and length in shape for shape in shapes)


def _role_of_companion(field: Field) -> Role:
    values = field.values
    if _is_binary(values):
        # A row of segments starts with 0. So does one that is padded on the left, but not all do.
        if values[..., 0].any():
            return "mask"
        return "types" if field.role == "tokens" else "other"
    if field.role == "tokens" and (np.diff(values) == 1).all():
        return "positions"
    return field.role


def _is_binary(values: Array) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _count_rows(fields: list[Field]) -> int:
    for field in fields:
        if field.role in MAINS and field.values.ndim > 1:
            return len(field.values)
    return 0


def _axes(fields: list[Field]) -> list[Axis]:
    axes = _main_axes([field for field in fields if field.role in MAINS])
    for field in fields:
        if field.role in COMPANIONS and (axis := _axis_of_companion(field, axes)):
            axis.places[field] = field.values.ndim - 1
    return axes


def _main_axes(mains: list[Field]) -> list[Axis]:
    """Fields with the same size on the same axis share it, but a target's length is its own."""
    axes: dict[tuple[int, int, bool], Axis] = {}
    for field in mains:
        for index, label in _free_axes(field).items():
            size = field.values.shape[index]
            key = size, index, field.role == "target"
            axis = axes.setdefault(key, Axis(size, {}, label))
            axis.places[field] = index
    return list(axes.values())


def _free_axes(field: Field) -> dict[int, str]:
    """The axes that may have another size, with their labels."""
    shape = field.values.shape
    last = len(shape) - 1
    if field.role in IDS or len(shape) <= 2:
        return {last: ""}
    if field.role == "image":
        has_channels_last = shape[-1] < shape[-3]
        width = last - 1 if has_channels_last else last
        return {width - 1: "high", width: "wide"}
    # Features may have their steps before their channels, or after them.
    return {axis: f"on axis {axis}" for axis in (1, 2) if shape[axis] > 1}


def _axis_of_companion(field: Field, axes: list[Axis]) -> Axis | None:
    """Where a source and a target are as long, the name decides, as in decoder_attention_mask."""
    fitting = [axis for axis in axes if axis.size == field.values.shape[-1]]
    is_of_target = "decoder" in field.path
    for axis in fitting:
        if (axis.main.role == "target") == is_of_target:
            return axis
    return fitting[0] if fitting else None


def _lengths_of(axis: Axis, fields: Sequence[Field]) -> list[Field]:
    """The inputs that say how long each row is along this axis."""
    if axis.main.role in ("target", "image"):
        return []
    lengths = [field for field in fields if field.role == "lengths"]
    return [field for field in lengths if field.values.max() == axis.size]


def _with_padding(axis: Axis, fields: list[Field], rows: int, mask: Any) -> Axis:
    shape = rows, axis.size
    real = _real_positions(axis, fields, shape, mask)
    if real is None or real.shape != shape:
        return axis
    is_padded = not real.all()
    has_empty_row = not real.any(axis=1).all()
    return replace(axis, real=real) if is_padded and not has_empty_row else axis


def _real_positions(
    axis: Axis, fields: list[Field], shape: tuple[int, int], mask: Any
) -> Array | None:
    """By a mask among the inputs, or else the user's mask, or else the rows' lengths."""
    if masks := axis.having(*MASKS):
        field = masks[-1]
        return np.asarray(field.values != 0 if field.role == "mask" else field.values == 0)
    if backends.is_tensor(mask) and axis.main.role in IDS:
        real: Array = option_values(mask, backends.export) != 0
        if real.shape == shape:
            return real
    if lengths := _lengths_of(axis, fields):
        return np.arange(axis.size) < lengths[-1].values.reshape(-1, 1)
    return None
