"""`mask` and `padding`: which positions see which."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.tensors import Array
from .attention import Attention
from .fault import Fault, Guess, Idea, Repair
from .fitting import at
from .profile import differing, first_differing


def other_mask(fault: Fault) -> Iterator[Idea]:
    attention, site = Attention.last(fault.program), fault.site
    if attention is None or site is None:
        return
    visible, shape = attention.visible, attention.shape
    where = at(attention.op)
    if not visible.all():
        message = f"the candidate's attention mask{where} is inverted"
        yield Repair(attention.masked(~visible), "mask", message)
    keys: Any = visible.any(axis=-2, keepdims=True) if len(shape) > 2 else np.array(True)
    pattern: Any = (
        visible.any(axis=tuple(range(len(shape) - 2))) if len(shape) > 2 else np.array(True)
    )
    seen_by_some = pattern
    pattern = pattern | ~pattern.any(axis=0) if pattern.ndim else pattern
    paddings: dict[str, list[Array]] = {"": [keys], "must hide the padded keys": []}
    for real in site.paddings(shape[-1]):
        if shape[0] % len(real) == 0:  # heads may be folded into the batch
            real = real.repeat(shape[0] // len(real), axis=0)
            paddings["must hide the padded keys"] += [
                real.reshape(-1, *[1] * (len(shape) - 2), shape[-1])
            ]
    paddings["hides keys that the reference does not"] = [np.array(True)]
    patterns = {"": pattern, **(_patterns(fault, seen_by_some, shape) if len(shape) > 2 else {})}
    seen = {visible.tobytes()} if not attention.fused else set()
    for (first, rule), (second, masks) in itertools.product(patterns.items(), paddings.items()):
        for mask in masks:
            trial = np.broadcast_to(rule & mask, shape)
            if trial.tobytes() not in seen:
                seen.add(trial.tobytes())
                words = ", and ".join(filter(None, (first, second))) or "adds its mask as 0 and 1"
                message = f"the candidate's attention{where} {words}"
                window = int(rule.sum(-1).max()) if first and rule.ndim else 0
                wants = "window", window if 0 < window < shape[-1] else None
                yield Repair(attention.masked(trial), "mask", message, wants=wants)


def _patterns(fault: Fault, now: Array, shape: tuple[int, ...]) -> dict[str, Array]:
    queries, keys = shape[-2:]
    age = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    back, ahead = int(age[now].max(initial=0)), int(-age[now].min(initial=0))
    has = f"sees {ahead} ahead" if ahead else f"sees a window of {back + 1}"
    if (back, ahead) == (age[:, now.any(axis=0)].max(initial=0), 0):
        has = "is causal"
    elif now[:, now.any(axis=0)].all():
        has = "sees every position"
    causal = "must see every earlier position and no later one"
    found = {
        causal if has == "is causal" else f"{has}, but {causal}": age >= 0,
        f"{has}, but must see every position": np.ones_like(age, bool),
    }
    widths = {back, back + 2} if back < keys - 1 else set()
    axes = (axis for axis, length in enumerate(fault.actual.shape) if length == queries)
    widths |= {first_differing(fault, axis) + keys - queries for axis in axes}
    if fault.site:
        layers = fault.site.modules.ref.by_path.values()
        stated = {v for each in layers for k, v in each.settings.items() if "window" in k}
        widths |= {v + more for v in stated if isinstance(v, int) for more in (0, 1)}
    for width in sorted(each for each in widths if 0 < each < keys):
        if ahead:
            words = f"sees {ahead} ahead, but must see {width - 1} to each side"
            found[words] = abs(age) < width
        found[f"{has}, but must see a window of {width}"] = (age >= 0) & (age < width)
    return found


def only_padded_rows(fault: Fault) -> Iterator[Idea]:
    mask, shape = fault.mask, fault.actual.shape
    stated = fault.site.padded_rows() if fault.site else None
    for axis in range(min(2, len(shape) - 1)):
        if stated is not None and len(stated) == shape[axis]:
            padded = stated
        # Along time, the late positions are the padded ones, and differing there says nothing.
        elif mask is not None and (axis == 0 or shape[1] < shape[0]):
            padded = ~np.asarray(np.moveaxis(mask, axis, 0).reshape(shape[axis], -1).all(axis=1))
        else:
            continue
        wrong = differing(fault, axis)
        if wrong.any() and not padded.all() and not (wrong & ~padded).any():
            message = "only rows with padding differ, so the padding reaches real positions"
            yield Guess("padding", message)


def from_one_index(fault: Fault) -> Iterator[Idea]:
    """The signatures of a window, of rotary positions and of a cache, where all else failed."""
    attention, shape = Attention.last(fault.program), fault.actual.shape
    if attention and len(attention.shape) > 2 and attention.shape[-1] > attention.shape[-2]:
        assert fault.site is not None
        if fault.site.match.origin.tap.call:
            yield Guess("cache", "the first call agrees; check the cached steps' positions")
    if fault.site and attention is None and fault.program:
        return
    for axis in range(1, len(shape) - 1) if len(shape) > 2 else ():
        wrong, first = differing(fault, axis), first_differing(fault, axis)
        if first == 0 or shape[axis] < 4 or wrong[first:].mean() < 0.9:
            continue
        seen = f"along axis {axis}, everything before index {first} agrees and the rest differs"
        if first > 1:
            yield Guess("mask", f"{seen}; look for a window or a length limit")
        elif fault.program is None and _grows(fault, axis):
            yield Guess("rope", f"{seen}, by more and more; check the rotary positions")


def _grows(fault: Fault, axis: int) -> bool:
    sizes = np.abs(np.moveaxis(fault.error, axis, 0)).reshape(fault.error.shape[axis], -1)
    early, late = np.array_split(sizes.mean(axis=1)[1:], 2)
    return bool(late.mean() > 1.3 * early.mean())
