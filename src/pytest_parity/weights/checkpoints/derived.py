"""Entries that a file does not hold as they are: a block of one, another order, a sum.

Each is a term over stored entries, and is worked out only when it is loaded.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

from ...core import terms
from ...core.names import families, normal
from ...core.tensors import Array
from ...core.terms import Read, Term
from ...formats.checkpoint import Entry
from ...formats.dtypes import encode, upcast_dtype
from ..formulas.combined import FOLD, combined

# A member of a stack may fuse several of the other side's weights: gate and up, or Q, K and V.
MAX_FUSED = 3


class Division(NamedTuple):
    """A way to cut a fused tensor into blocks."""

    axis: int
    lengths: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Rearranged(Entry):
    """Its term only picks and reorders, so it works on bits of any dtype."""

    stored: Entry
    term: Term
    extent: tuple[int, int] | None


def term_of(entry: Entry) -> Term:
    """How an entry is read from the tensor that is stored under its name."""
    return entry.term if isinstance(entry, _Rearranged) else Term.read(entry.name, entry.shape)


def extent_of(entry: Entry) -> tuple[int, int] | None:
    """Where a block starts and stops in the tensor that it was cut from."""
    return entry.extent if isinstance(entry, _Rearranged) else None


def _rearranged(entry: Entry, term: Term, **fields: Any) -> Entry:
    stored = entry.stored if isinstance(entry, _Rearranged) else entry
    return _Rearranged(
        entry.name,
        term.shape,
        entry.dtype,
        lambda: term.values(lambda _: stored.load()),
        buffer=entry.buffer,
        file=entry.file,
        stored=stored,
        term=term,
        **fields,
    )


def permuted(entry: Entry, axes: tuple[int, ...], shape: tuple[int, ...]) -> Entry:
    if axes == tuple(sorted(axes)) and shape == entry.shape:
        return entry
    term = term_of(entry).transpose(axes).reshape(shape)
    return _rearranged(
        entry, term, base=entry, storage=entry.storage, part=entry.part, extent=extent_of(entry)
    )


def blocks(entry: Entry, division: Division) -> list[Entry]:
    axis, lengths = division
    entries = []
    for term, stop in zip(terms.blocks(term_of(entry), lengths, axis), accumulate(lengths)):
        start = stop - term.shape[axis]
        part = f"[{':, ' * axis}{start}:{stop}]"
        entries.append(_rearranged(entry, term, part=part, extent=(start, stop)))
    return entries


def divisions(shape: tuple[int, ...], lengths: set[int]) -> Iterator[Division]:
    """How a fused tensor might divide into blocks whose lengths the other side has."""
    for axis in _fused_axes(len(shape)):
        whole = shape[axis]
        for count in (2, 3, 4):  # gate and up; Q, K and V; an LSTM's gates
            if whole and whole % count == 0 and whole // count in lengths:
                yield Division(axis, (whole // count,) * count)
        for keys in sorted(lengths):  # grouped-query attention: Q is a multiple of K and of V
            queries = whole - 2 * keys
            if 0 < keys < queries and whole % keys == 0 and queries in lengths:
                yield Division(axis, (queries, keys, keys))


def _fused_axes(ndim: int) -> list[int]:
    """The first or the last. In a stack of experts, the rows are the middle axis."""
    return list(range(ndim)) if ndim <= 3 else [0, ndim - 1]


def computed(name: str, term: Term, read: Read, dtype: str, **fields: Any) -> Entry:
    """An entry whose term may do arithmetic. `read` gives values, and the result is rounded."""
    return Entry(name, term.shape, dtype, lambda: encode(term.values(read), dtype), **fields)


def combination(how: str, first: Entry, second: Entry) -> Entry:
    """The one weight that another model may hold for these two."""
    sources = {"first": first, "second": second}
    term = combined(how, Term.read("first", first.shape), Term.read("second", second.shape))

    def read(key: str) -> Array:
        return sources[key].values()

    dtype = upcast_dtype(second.dtype)
    if how == FOLD:
        return computed(normal(first.name).removesuffix("_g"), term, read, dtype)
    return computed(first.name, term, read, dtype, part=f" + {second.name}")


def unstacked(entries: list[Entry], others: list[Entry]) -> dict[Entry, list[Entry]]:
    """The members of each tensor that has the size of a numbered family of the `others`."""
    possible = set(_possible_stacks(others))
    return {
        entry: [_member(entry, index) for index in range(entry.shape[0])]
        for entry in entries
        if len(entry.shape) > 1 and not entry.part and (entry.shape[0], entry.size) in possible
    }


def _possible_stacks(entries: list[Entry]) -> Iterator[tuple[int, int]]:
    """The count of members and the size of each stack that could be made of these."""
    sizes = {entry.name: entry.size for entry in entries if not entry.part}
    for kinds in families(sizes):
        for family in kinds:
            for fused in range(1, MAX_FUSED + 1):
                yield len(family), len(family) * sizes[family[0]] * fused


def _member(stack: Entry, index: int) -> Entry:
    """Its name ends in its index, so the checks on numbered names see exchanged members."""
    term = Term.read(stack.name, stack.shape)[index]
    member = replace(stack, name=f"{stack.name}.{index}", shape=term.shape, storage=None)
    load_span = stack.load_span
    if load_span is None:
        return replace(member, load=lambda: term.values(lambda _: stack.load()))
    # It is one run of the file's elements, so the rest of the stack need not be read.
    first = index * term.size
    return replace(
        member,
        load=lambda: load_span(first, first + term.size).reshape(term.shape),
        load_span=lambda start, stop: load_span(first + start, first + stop),
    )
