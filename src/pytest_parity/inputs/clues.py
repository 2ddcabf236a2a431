"""What two models suggest trying: their vocabularies, and the lengths that they name."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.protocol import Capability, Model, Offloaded
from ..core.modules import Layer, is_matrix, size_of
from ..core.settings import Length, lengths_named
from ..core.taps import Event
from ..core.tensors import Array, Tensor, coarsest, kind_of, roundoff
from ..core.thresholds import FACTOR
from ..sides.runs import RunError, RunSpec
from ..sides.side import Side
from .fields import IDS, Field, Given
from .variations import Vocabulary

ROWS_AT_ONCE = 4096
MAX_DIFFERING = 32


@dataclass(frozen=True)
class Clues:
    vocabularies: dict[Field, Vocabulary]
    lengths: list[Length]
    disputed: set[int]  # the lengths that one side names, and the other should
    parameters: int


def config_of(model: Model) -> dict[str, Any]:
    return model.config() if Capability.CONFIG in model.can else {}


def clues_from(reference: Side, candidate: Side, given: Given) -> Clues:
    sides = reference, candidate
    configs = [config_of(side.models[0]) for side in sides]
    layers = [side.models[0].layers() for side in sides]
    ref, cand = (
        {length.value: length for length in lengths_named(*each)} for each in zip(configs, layers)
    )
    tables = [_tables(side, own, given) for side, own in zip(sides, layers)]
    vocabularies = {
        field: _vocabulary(field, given, sides, [each.get(field) for each in tables], configs)
        for field in given.having(*IDS)
    }
    parameters = size_of(w for layer in layers[0] for w in layer.weights if not w.tied_to)
    lengths = sorted({**cand, **ref}.values(), key=lambda length: length.value)
    names = {each.name for each in ref.values()} & {each.name for each in cand.values()}
    lone = (each for each in lengths if each.value in ref.keys() ^ cand.keys())
    disputed = {each.value for each in lone if each.window or each.name in names}
    return Clues(vocabularies, lengths, disputed, parameters)


def _tables(side: Side, layers: list[Layer], given: Given) -> dict[Field, Layer]:
    """The embedding in which a run first looks up each input's ids."""
    tables = {
        layer.path: layer
        for layer in layers
        if layer.kind == "embedding" or "embed" in layer.type.lower()
        if layer.weights and is_matrix(layer.weights[0]) and not layer.weights[0].shape[2:]
        if "position" not in layer.type.lower()  # some are given the ids, to count them
    }
    found: dict[Field, Layer] = {}
    fields = given.having(*IDS)

    def watch(event: Event) -> None:
        if event.edge == "in" and event.layer in tables:
            for tensor in event.tensors.values():
                ids = set(tensor.data.flat) if kind_of(tensor.dtype) == "integer" else set()
                for field in (field for field in fields if set(field.values.flat) == ids):
                    found.setdefault(field, tables[event.layer])

    if fields and tables and Capability.OBSERVE in side.can:
        with suppress(RunError):
            side.watch(RunSpec("to see where it looks up its ids"), watch, reading=set(tables))
    return found


def _vocabulary(
    field: Field,
    given: Given,
    sides: tuple[Side, Side],
    tables: list[Layer | None],
    configs: list[dict[str, Any]],
) -> Vocabulary:
    def named(*names: str) -> list[int]:
        settings = [*(table.settings for table in tables if table), *configs]
        found = (each.get(name) for each in settings for name in names)
        return [value for value in found if type(value) is int and value >= 0]

    sizes = [table.weights[0].shape[0] for table in tables if table] + named("vocab_size")
    size = max([*sizes[:1], int(field.values.max()) + 1])
    padded = (axis.real for axis in given.axes if axis.main is field and axis.real is not None)
    pads = [int(field.values[~real][0]) for real in padded] + named("padding_idx", "pad_token_id")
    pads += [0] * any(table and table.settings.get("mask_zero") for table in tables)
    differing: tuple[int, ...] = ()
    if tables[0] and tables[1] and all(Capability.WEIGHTS in side.can for side in sides):
        with suppress(Offloaded):
            names = tables[0].weights[0].name, tables[1].weights[0].name
            ref, cand = (side.models[0].read(name) for side, name in zip(sides, names))
            rows = _differing_rows(ref, cand, np.unique(field.values))
            differing = tuple(row for row in rows if row not in pads[:1])
    ends = named("eos_token_id", "sep_token_id")
    special = named(*{name for each in configs for name in each if name.endswith("_token_id")})
    # The padding's id is a real token only where it is the end's as well.
    special = sorted(
        {each for each in special if each < size and (each in ends or each not in pads)}
    )
    pads = [each for each in pads[:1] if each < size]
    return Vocabulary(size, tuple(pads), tuple(ends), tuple(special), differing)


def _differing_rows(ref: Tensor, cand: Tensor, known: Array) -> list[int]:
    """Beyond rounding, and a scale that one side has folded into its table."""
    rows = min(ref.shape[0], cand.shape[0])
    if ref.shape[1:] != cand.shape[1:] or "float" not in cand.dtype or known.max() >= rows:
        return []

    def read(index: Any) -> list[Array]:
        return [Tensor(t.data[index], t.dtype).values().astype(np.float32) for t in (ref, cand)]

    first, second = read(known)
    scale = float((first * second).sum(dtype=float) / ((first * first).sum(dtype=float) or 1))
    errors = []
    for start in range(0, rows, ROWS_AT_ONCE):
        a, b = read(slice(start, min(start + ROWS_AT_ONCE, rows)))
        size = np.maximum(np.abs(a * scale).max(axis=1), np.abs(b).max(axis=1))
        errors.append(np.abs(a * scale - b).max(axis=1) / np.where(size > 0, size, 1))
    error = np.nan_to_num(np.concatenate(errors), nan=np.inf)
    worst = np.argsort(-error, kind="stable")[:MAX_DIFFERING]
    limit = FACTOR * roundoff(coarsest(ref.dtype, cand.dtype, "float32"))
    return [int(row) for row in worst if error[row] > limit]
