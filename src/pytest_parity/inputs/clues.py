"""What two models suggest trying: their vocabularies, and the lengths that they name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product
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
    ref, cand = _describe(reference, given), _describe(candidate, given)
    vocabularies = {field: _vocabulary(field, given, ref, cand) for field in given.having(*IDS)}
    by_value = {**cand.lengths, **ref.lengths}
    lengths = [by_value[value] for value in sorted(by_value)]
    disputed = _disputed(ref.lengths, cand.lengths)
    return Clues(vocabularies, lengths, disputed, _count_parameters(ref.layers))


@dataclass(frozen=True)
class _Description:
    """What one side shows of itself."""

    side: Side
    config: dict[str, Any]
    layers: list[Layer]
    lengths: dict[int, Length]  # by their values
    tables: dict[Field, Layer]  # the embedding of each input of ids


def _describe(side: Side, given: Given) -> _Description:
    model = side.models[0]
    config, layers = config_of(model), model.layers()
    lengths = {length.value: length for length in lengths_named(config, layers)}
    return _Description(side, config, layers, lengths, _tables(side, layers, given))


def _count_parameters(layers: list[Layer]) -> int:
    weights = chain.from_iterable(layer.weights for layer in layers)
    return size_of(weight for weight in weights if not weight.tied_to)


def _disputed(ref: dict[int, Length], cand: dict[int, Length]) -> set[int]:
    """A window that only one side has, or the values of a setting on which they disagree."""
    ref_names = {length.name for length in ref.values()}
    shared_names = {length.name for length in cand.values() if length.name in ref_names}
    by_value = {**cand, **ref}
    one_sided = [by_value[value] for value in ref.keys() ^ cand.keys()]
    return {length.value for length in one_sided if length.window or length.name in shared_names}


def _tables(side: Side, layers: list[Layer], given: Given) -> dict[Field, Layer]:
    """The embedding in which a run first looks up each input's ids."""
    embeddings = {layer.path: layer for layer in layers if _is_table_of_ids(layer)}
    fields = given.having(*IDS)
    tables: dict[Field, Layer] = {}

    def watch(event: Event) -> None:
        if event.edge == "in" and event.layer in embeddings:
            for field in _with_same_ids(fields, event.tensors.values()):
                tables.setdefault(field, embeddings[event.layer])

    if fields and embeddings and Capability.OBSERVE in side.can:
        with suppress(RunError):
            side.watch(RunSpec("to see where it looks up its ids"), watch, reading=set(embeddings))
    return tables


def _is_table_of_ids(layer: Layer) -> bool:
    type_name = layer.type.lower()
    if layer.kind != "embedding" and "embed" not in type_name:
        return False
    if "position" in type_name:  # some are given the ids, to count them
        return False
    if not layer.weights:
        return False
    table = layer.weights[0]
    return is_matrix(table) and len(table.shape) <= 2


def _with_same_ids(fields: list[Field], tensors: Iterable[Tensor]) -> Iterator[Field]:
    for tensor in tensors:
        if kind_of(tensor.dtype) == "integer":
            ids = set(tensor.data.flat)
            yield from (field for field in fields if set(field.values.flat) == ids)


def _vocabulary(field: Field, given: Given, ref: _Description, cand: _Description) -> Vocabulary:
    tables = [side.tables[field] for side in (ref, cand) if field in side.tables]
    configs = [ref.config, cand.config]
    settings = [*(table.settings for table in tables), *configs]
    size = _vocabulary_size(field, tables, settings, ref.side.ids_in_use)
    pads = [*_given_pads(field, given), *_declared_pads(tables, settings)]
    ends = _whole_numbers(settings, ["eos_token_id", "sep_token_id"])

    names = {name for name in chain(*configs) if name.endswith("_token_id")}
    special = {token for token in _whole_numbers(settings, names) if token < size}
    # The padding's id is a real token only where it is the end's as well.
    special -= set(pads) - set(ends)

    likeliest_pad = pads[:1]
    differing = [token for token in _differing_ids(field, ref, cand) if token not in likeliest_pad]
    return Vocabulary(
        size,
        pads=tuple(token for token in likeliest_pad if token < size),
        ends=tuple(ends),
        special=tuple(sorted(special)),
        differing=tuple(differing),
    )


def _whole_numbers(settings: list[dict[str, Any]], names: Iterable[str]) -> list[int]:
    """The values of these settings, but for a None, a list or a -1."""
    values = (table.get(name) for table, name in product(settings, names))
    return [value for value in values if type(value) is int and value >= 0]


def _vocabulary_size(
    field: Field, tables: list[Layer], settings: list[dict[str, Any]], in_use: int
) -> int:
    declared = [in_use] if in_use else [table.weights[0].shape[0] for table in tables]
    declared += _whole_numbers(settings, ["vocab_size"])
    at_least = int(field.values.max()) + 1
    return max(declared[0], at_least) if declared else at_least


def _given_pads(field: Field, given: Given) -> Iterator[int]:
    """The id with which the given input is padded, if it is."""
    for axis in given.axes:
        if axis.main is field and axis.real is not None:
            yield int(field.values[~axis.real][0])


def _declared_pads(tables: list[Layer], settings: list[dict[str, Any]]) -> Iterator[int]:
    yield from _whole_numbers(settings, ["padding_idx", "pad_token_id"])
    if any(table.settings.get("mask_zero") for table in tables):  # Keras's way to say so
        yield 0


def _differing_ids(field: Field, ref: _Description, cand: _Description) -> list[int]:
    """Those whose embeddings differ, if both sides' tables can be read."""
    for model in (ref, cand):
        if field not in model.tables or Capability.WEIGHTS not in model.side.can:
            return []
    try:
        ref_table, cand_table = _read_table(ref, field), _read_table(cand, field)
    except Offloaded:
        return []
    return _differing_rows(ref_table, cand_table, np.unique(field.values))


def _read_table(model: _Description, field: Field) -> Tensor:
    return model.side.models[0].read(model.tables[field].weights[0].name)


def _differing_rows(ref: Tensor, cand: Tensor, given_ids: Array) -> list[int]:
    """Beyond rounding, and a scale that one side has folded into its table. The worst first."""
    rows = min(ref.shape[0], cand.shape[0])
    if ref.shape[1:] != cand.shape[1:] or "float" not in cand.dtype or given_ids.max() >= rows:
        return []
    scale = _best_scale(_rows_of(ref, given_ids), _rows_of(cand, given_ids))
    blocks = []
    for start in range(0, rows, ROWS_AT_ONCE):
        block = slice(start, min(start + ROWS_AT_ONCE, rows))
        blocks.append(_error_by_row(_rows_of(ref, block) * scale, _rows_of(cand, block)))
    errors = np.nan_to_num(np.concatenate(blocks), nan=np.inf)
    worst = np.argsort(-errors, kind="stable")[:MAX_DIFFERING]
    limit = FACTOR * roundoff(coarsest(ref.dtype, cand.dtype, "float32"))
    return [int(row) for row in worst if errors[row] > limit]


def _rows_of(table: Tensor, index: Array | slice) -> Array:
    return Tensor(table.data[index], table.dtype).values().astype(np.float32)


def _best_scale(ref: Array, cand: Array) -> float:
    """The factor that brings `ref` closest to `cand`, by least squares."""
    squares = (ref * ref).sum(dtype=float)
    return float((ref * cand).sum(dtype=float) / (squares or 1))


def _error_by_row(ref: Array, cand: Array) -> Array:
    size = np.maximum(np.abs(ref).max(axis=1), np.abs(cand).max(axis=1))
    return np.asarray(np.abs(ref - cand).max(axis=1) / np.where(size > 0, size, 1))
