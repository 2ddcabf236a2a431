"""`layout`: the channels of an attention, split into another number of heads."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from ..backends.programs import Edits, Op, Program
from ..core.modules import Layer, ancestors
from .attention import MULTI_HEAD, Attention
from .fault import Fault, Guess, Idea, Repair
from .fitting import at
from .layout import CAUSE
from .routing import RESHAPES
from .site import Site

# The counts nearest to the candidate's own, where the reference does not state its own.
MAX_COUNTS = 6
_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_WIDTHS = ("head_dim", "head_size", "attention_head_size", "key_dim", "dim_head", "d_head")


def in_words(cand: int, ref: int, where: str = "") -> str:
    return f"the candidate's attention{where} has {cand} heads, and the reference's {ref}"


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def other_count(fault: Fault) -> Iterator[Idea]:
    site, program = fault.site, fault.program
    if site is None or program is None:
        return
    for op in program.named(MULTI_HEAD):
        width, heads = op.argument("embed_dim_to_check"), op.argument("num_heads")
        for count in _counts(site, width, heads):
            yield Repair(
                {op: {op.key("num_heads"): count}},
                CAUSE,
                in_words(heads, count, at(op)),
                wants=("heads?$", count),
            )
    attention = Attention.last(program)
    splits = _splits(program, attention) if attention else []
    if attention is None or not splits:
        return
    heads, size = max((op.shape or ())[-2:] for op in splits)
    for count in _counts(site, heads * size, heads):
        right = heads * size // count
        edits: Edits = dict.fromkeys(splits, lambda x, n=right: x.reshape(*x.shape[:-2], -1, n))
        # The scale of the scores usually follows the width of a head, but may be written out.
        for scale in (attention.scaled(math.sqrt(size / right)), attention.scaled(1)):
            yield Repair(
                edits | scale,
                CAUSE,
                in_words(heads, count, at(splits[0])),
                wants=("heads?$", count),
            )
    if (stated := _stated_count(site, heads * size)) not in (None, heads):
        yield Guess(CAUSE, in_words(heads, stated or 0, at(splits[0])))


def _splits(program: Program, attention: Attention) -> list[Op]:
    """The reshapes that cut the last axis into heads."""
    queries = next(iter(attention.operands()), None)
    size = (queries.shape or ())[-1:] if queries else None
    return [
        op
        for op in program.named(*RESHAPES)
        if (op.shape or ())[-1:] == size != (op.inputs[0].shape or ())[-1:]
        and len(op.shape or ()) > len(op.inputs[0].shape or ())
    ]


def _counts(site: Site, width: int, heads: int) -> list[int]:
    if stated := _stated_count(site, width):
        return [stated] * (stated != heads)
    others = (count for count in divisors(width) if count != heads)
    return sorted(others, key=lambda count: abs(math.log(count / heads)))[:MAX_COUNTS]


def _stated_count(site: Site, width: int) -> int | None:
    layers = _reference_layers(site)
    size = _setting(layers, _WIDTHS)
    return _setting(layers, _COUNTS) or (width // size if size and width % size == 0 else None)


def _reference_layers(site: Site) -> list[Layer]:
    return _around(site.match.ref_place, site.modules.ref.by_path)


def _around(path: str, layers: dict[str, Layer]) -> list[Layer]:
    """The layer, and the one above it, of which it may be a projection."""
    return [layers[each] for each in [*ancestors(path)][:2] if each in layers]


def _setting(layers: Iterable[Layer], names: tuple[str, ...]) -> int | None:
    settings = (item for layer in layers for item in layer.settings.items())
    return next((v for k, v in settings if k.strip("_") in names and type(v) is int), None)
