"""Lines up the weights of two things that should hold the same ones, for `parity.weights`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from ..backends.layout import as_stored
from ..core.modules import Weight
from ..core.names import named_by
from ..core.tensors import Array
from ..errors import UsageError, suggest
from ..formats.checkpoint import Checkpoint, Entry
from ..formats.dtypes import encode, upcast_dtype
from . import links as op
from .by_value import aligned
from .crossings import conventions, crossings, is_square_matrix
from .links import Link, built, links_of, pieces_of
from .live import Live
from .mapping import build_map
from .matching import match, match_checkpoints
from .pairs import Matching, Pair
from .rules import Rules, expanded
from .transforms import FOLD, SUM


def align_models(source: Live, target: Live, rules: Rules | None) -> Matching:
    """Through the map that `transfer` uses; what that leaves is matched by name and value."""
    found = build_map(source, target, rules, use_values=True)
    pairs: list[Pair] = []
    by_value: list[Pair] = []
    for link in found.links.values():
        if not link.operations & set(op.SHARED_OUT):
            pair = Pair(_made(link, source), target.entry(link.target), _how(link))
            (by_value if link.evidence in ("value", "elimination") else pairs).append(pair)
    # Where the candidate keeps in two weights what the reference has in one, its two are joined.
    backward = links_of(
        (piece, group.evidence)
        for group in found.groups
        if group.is_pair
        for piece in pieces_of(group.targets[0], group.sources[0])
        if piece.operation in (SUM, FOLD)
    )
    for link in backward.values():
        pairs.append(Pair(source.entry(link.target), _made(link, target), _how(link)))
    rest = match(
        map(source.entry, found.unpaired_sources), map(target.entry, found.unpaired_targets)
    )
    order = {name: index for index, name in enumerate(source.weights)}
    across = source.model.backend.name != target.model.backend.name
    pairs += _uncrossed(by_value + _oriented(rest.pairs, across))
    rest.pairs = sorted(pairs, key=lambda pair: order.get(pair.left.name, len(order)))
    rest.ruled_out = sorted(found.ruling.kept | found.ruling.dropped)
    return rest


def _how(link: Link) -> tuple[str, ...]:
    return tuple(link.operations & {SUM, FOLD})


def _made(link: Link, model: Live) -> Entry:
    first, *others = link.sources or (link.target,)
    dtype, pieces = model.entry(first).dtype, link.pieces
    slots = [slot for piece in pieces for slot in (*piece.sources, piece.target)]
    plain = link.operations == {op.COPY} and all(slot.view is as_stored for slot in slots)
    if plain and len(slots) == 2 and first.shape == link.target.shape:
        return replace(model.entry(first), storage=None)  # with no copy of it
    return Entry(
        first.name,
        link.target.shape,
        dtype,
        lambda: encode(built(link, model.values).values(), dtype),
        buffer=first.buffer,
        part="".join(f" + {other.name}" for other in others),
    )


def align_checkpoints(left: Checkpoint, right: Checkpoint, rules: Rules | None) -> Matching:
    """With no layers to go by, a rule's weights are taken as they are stored."""
    pairs: list[Pair] = []
    used: set[Entry] = set()
    ruled_out: list[Entry] = []
    for name, sources, function in expanded(rules, right.entries):
        if name is None or not (sources or function):
            side, globs = (left, sources) if name is None else (right, [name])
            ruled_out += [entry for entry in side.entries.values() if named_by(entry.name, globs)]
            continue
        target, given = _entry(right, name), [_entry(left, source) for source in sources]
        first = given[0] if given else target
        if function:
            dtype = upcast_dtype(first.dtype)
            made = partial(_apply, function, given, target, dtype)
            first = Entry(first.name, target.shape, dtype, made)
        pairs.append(Pair(first, target))
        used |= {target, *given}
    used.update(ruled_out)
    rest = match_checkpoints(left, right, used)
    rest.ruled_out = [entry.name for entry in ruled_out]
    across = any(
        a.format == "keras" and _named_like_torch(b) for a, b in ((left, right), (right, left))
    )
    rest.pairs = pairs + _uncrossed(_oriented(rest.pairs, across))
    return rest


def _entry(checkpoint: Checkpoint, name: str) -> Entry:
    if name not in checkpoint.entries:
        remedy = suggest(name, checkpoint.entries)
        raise UsageError(f"rules: {checkpoint.label} has no weight {name!r}; {remedy}")
    return checkpoint.entries[name]


def _apply(function: Any, given: list[Entry], target: Entry, dtype: str) -> Array:
    *sources, weight = (
        Weight(e.name, "", e.shape, upcast_dtype(e.dtype)) for e in (*given, target)
    )
    link = Link(weight, tuple(sources), "rule", function=function)
    values = {entry.name: entry.values() for entry in given}
    return encode(built(link, values.__getitem__).values(), dtype)


def _oriented(pairs: list[Pair], across: bool) -> list[Pair]:
    """A square matrix must be transposed if the two sides' other matrices are, and not if not."""
    ways = conventions(pairs) or {across}
    kept = []
    for pair in pairs:
        right = pair.right.base or pair.right
        if pair.by_name:  # one name, so one layout
            pair = replace(pair, right=right, how=(FOLD,) * pair.computed, flaw="")
        elif is_square_matrix(pair) and len(ways) == 1:
            pair = aligned(pair.left, right, (1, 0) if True in ways else (0, 1))
        kept.append(pair)
    return kept


def _named_like_torch(checkpoint: Checkpoint) -> bool:
    return any("weight" in name.rpartition(".")[2] for name in checkpoint.entries)


def _uncrossed(pairs: list[Pair]) -> list[Pair]:
    """Values find a match for a misplaced weight too, which would hide the fault."""
    wanted = crossings(pairs)
    return [replace(pair, right=pairs[wanted.get(i, i)].right) for i, pair in enumerate(pairs)]
