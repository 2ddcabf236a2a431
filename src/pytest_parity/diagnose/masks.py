"""`mask`: which positions of an attention see which.

A mask is taken to have two parts: which keys each query sees by their distance, and which keys are
padding. Each part is tried as it is, and in the other usual forms.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core import masks
from ..core.tensors import Array
from ..core.thresholds import SENTINEL
from .attention import Attention, FusedAttention, last_attention
from .fault import Fault, FieldNamed, Guess, Idea, Repair
from .paddings import real_positions
from .profile import first_differing
from .site import Site
from .words import at

_CAUSAL = "is causal"


class MaskPart(NamedTuple):
    change: str  # in words. Empty if it is what the candidate has
    visible: Array  # broadcasts to the scores


def other_mask(fault: Fault) -> Iterator[Idea]:
    yield from _as_a_mask(fault)
    attention, site = last_attention(fault.program), fault.site
    if attention is None or site is None:
        return
    where = at(attention.op)
    if not attention.visible.all():
        message = f"the candidate's attention mask{where} is inverted"
        yield Repair(attention.masked(~attention.visible), "mask", message)

    paddings = _padding_parts(site, attention)
    # A fused call's own mask is tried again too: made anew, it loses any 0 and 1 that it adds.
    tried = set() if isinstance(attention, FusedAttention) else {attention.visible.tobytes()}
    for distance, padding in itertools.product(_distance_parts(fault, site, attention), paddings):
        visible = np.broadcast_to(distance.visible & padding.visible, attention.shape)
        if visible.tobytes() in tried:
            continue
        tried.add(visible.tobytes())
        changes = ", and ".join(filter(None, (distance.change, padding.change)))
        message = f"the candidate's attention{where} {changes or 'adds its mask as 0 and 1'}"
        wants = FieldNamed("window", _window_of(distance))
        yield Repair(attention.masked(visible), "mask", message, wants=wants)


def _as_a_mask(fault: Fault) -> Iterator[Idea]:
    """The wrong tensor is itself a mask, of zeros and a fill."""
    if fault.site is None or min(fault.expected.min(), fault.actual.min()) > -SENTINEL:
        return
    ref, cand = masks.visible(fault.expected), masks.visible(fault.actual)
    if ref is not None and cand is not None:
        shown, hidden = (cand & ~ref).sum(), (ref & ~cand).sum()
        differences = [f"shows {shown:,} positions that the reference's hides"] if shown else []
        if hidden:
            differences.append(f"hides {hidden:,} positions that the reference's shows")
        if differences:
            yield Guess("mask", f"the candidate's mask {', and '.join(differences)}")


def _window_of(distance: MaskPart) -> int | None:
    """As a config would have it: None for no window."""
    if not distance.change:
        return None
    most_seen = int(distance.visible.sum(axis=-1).max())
    return most_seen if 0 < most_seen < distance.visible.shape[-1] else None


def _padding_parts(site: Site, attention: Attention) -> list[MaskPart]:
    shape, every_key = attention.shape, np.array(True)
    now = attention.visible.any(axis=-2, keepdims=True) if len(shape) > 2 else every_key
    parts = [MaskPart("", np.asarray(now))]
    for real in real_positions(site, shape[-1]):
        if shape[0] % len(real) == 0:  # heads may be folded into the batch
            rows = real.repeat(shape[0] // len(real), axis=0)
            between = tuple(range(1, len(shape) - 1))
            parts.append(MaskPart("must hide the padded keys", np.expand_dims(rows, between)))
    parts.append(MaskPart("hides keys that the reference does not", every_key))
    return parts


def _distance_parts(fault: Fault, site: Site, attention: Attention) -> list[MaskPart]:
    shape = attention.shape
    if len(shape) == 2:
        return [MaskPart("", np.array(True))]
    now = np.asarray(attention.visible.any(axis=tuple(range(len(shape) - 2))))
    never_seen = ~now.any(axis=0)  # these keys are padding in every row, which is the other part
    return [MaskPart("", now | never_seen), *_other_distances(fault, site, now)]


def _other_distances(fault: Fault, site: Site, now: Array) -> Iterator[MaskPart]:
    """`now` says for each query and key whether any head of any row sees it."""
    queries, keys = now.shape
    # How far each key lies before each query. With a cache, the queries are the last positions.
    age = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    back, ahead = int(age[now].max(initial=0)), int(-age[now].min(initial=0))
    has = _pattern_in_words(now, age, back, ahead)

    causal = "must see every earlier position and no later one"
    yield MaskPart(causal if has == _CAUSAL else f"{has}, but {causal}", age >= 0)
    yield MaskPart(f"{has}, but must see every position", np.ones_like(age, bool))
    for width in _widths_to_try(fault, site, queries, keys, back):
        if ahead:
            change = f"sees {ahead} ahead, but must see {width - 1} to each side"
            yield MaskPart(change, abs(age) < width)
        yield MaskPart(f"{has}, but must see a window of {width}", (age >= 0) & (age < width))


def _pattern_in_words(now: Array, age: Array, back: int, ahead: int) -> str:
    real = now.any(axis=0)
    if ahead == 0 and back == age[:, real].max(initial=0):
        return _CAUSAL
    if now[:, real].all():
        return "sees every position"
    return f"sees {ahead} ahead" if ahead else f"sees a window of {back + 1}"


def _widths_to_try(fault: Fault, site: Site, queries: int, keys: int, back: int) -> list[int]:
    widths = set()
    if back < keys - 1:  # it has a window of back + 1, which may be off by one
        widths |= {back, back + 2}
    # The first query that differs is the first from which the reference's window hides a key.
    for axis, length in enumerate(fault.actual.shape):
        if length == queries:
            widths.add(first_differing(fault, axis) + keys - queries)
    # A stated window may or may not count the query's own position.
    for layer in site.modules.ref.by_path.values():
        for name, value in layer.settings.items():
            if "window" in name and isinstance(value, int):
                widths |= {int(value), value + 1}
    return sorted(width for width in widths if 0 < width < keys)
