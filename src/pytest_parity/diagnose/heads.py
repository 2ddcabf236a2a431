"""`layout`: the channels of an attention, split into another number of heads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from ..backends.programs import Edits, Op
from ..core.modules import ancestors
from ..core.tensors import Array
from .attention import MULTI_HEAD, Attention, last_attention
from .calls import RESHAPES, shape_of
from .fault import Fault, FieldNamed, Guess, Idea, Repair
from .layout import CAUSE
from .site import Site
from .words import at

# The counts nearest to the candidate's own, where the reference does not state its own.
MAX_COUNTS = 6
_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_WIDTHS = ("head_dim", "head_size", "attention_head_size", "key_dim", "dim_head", "d_head")


def heads_in_words(cand: int, ref: int, where: str = "") -> str:
    return f"the candidate's attention{where} has {cand} heads, and the reference's {ref}"


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def other_count(fault: Fault) -> Iterator[Idea]:
    if fault.site is None:
        return
    for op in fault.calls_named(MULTI_HEAD):
        yield from _as_an_argument(fault.site, op)
    if attention := last_attention(fault.program):
        yield from _as_reshapes(fault.site, attention)


def _repair(edits: Edits, cand: int, ref: int, op: Op) -> Repair:
    return Repair(edits, CAUSE, heads_in_words(cand, ref, at(op)), wants=FieldNamed("heads?$", ref))


def _as_an_argument(site: Site, op: Op) -> Iterator[Idea]:
    width, heads = op.argument("embed_dim_to_check"), op.argument("num_heads")
    for count in _counts_to_try(site, width, heads):
        yield _repair({op: {op.key("num_heads"): count}}, heads, count, op)


def _as_reshapes(site: Site, attention: Attention) -> Iterator[Idea]:
    splits = _splits(attention)
    if not splits:
        return
    heads, size = max(shape_of(op)[-2:] for op in splits)  # the keys may have fewer
    width = heads * size
    for count in _counts_to_try(site, width, heads):
        right_size = width // count
        edits: Edits = dict.fromkeys(splits, partial(_in_heads_of, right_size))
        # The scale of the scores usually follows the width of a head, but may be written out.
        for factor in (math.sqrt(size / right_size), 1):
            yield _repair(edits | attention.scaled(factor), heads, count, splits[0])
    # No trial can show it where rotary tables are made for the candidate's size of head.
    stated = _stated_count(site, width)
    if stated is not None and stated != heads:
        yield Guess(CAUSE, heads_in_words(heads, stated, at(splits[0])))


def _in_heads_of(size: int, values: Array) -> Array:
    return values.reshape(*values.shape[:-2], -1, size)


def _splits(attention: Attention) -> list[Op]:
    """The reshapes that cut the last axis into heads."""
    queries = next(iter(attention.operands()), None)
    if queries is None:
        return []
    head_size = shape_of(queries)[-1:]
    splits = []
    for op in attention.program.named(*RESHAPES):
        before, after = shape_of(op.inputs[0]), shape_of(op)
        if len(after) > len(before) and after[-1:] == head_size and before[-1:] != head_size:
            splits.append(op)
    return splits


def _counts_to_try(site: Site, width: int, heads: int) -> list[int]:
    stated = _stated_count(site, width)
    if stated == heads:
        return []
    if stated:
        return [stated]
    others = [count for count in divisors(width) if count != heads]
    return sorted(others, key=lambda count: abs(math.log(count / heads)))[:MAX_COUNTS]


def _stated_count(site: Site, width: int) -> int | None:
    if count := _stated(site, _COUNTS):
        return count
    size = _stated(site, _WIDTHS)
    return width // size if size and width % size == 0 else None


def _stated(site: Site, names: tuple[str, ...]) -> int | None:
    """By the reference's layer, or by the one above it, of which it may be a projection."""
    layers = site.modules.ref.by_path
    for path in list(ancestors(site.match.ref_place))[:2]:
        settings = layers[path].settings if path in layers else {}
        for name, value in settings.items():
            if name.strip("_") in names and type(value) is int:
                return value
    return None
