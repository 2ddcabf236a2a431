"""The first input for two models: from a file, their processors, or what they declare."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import backends
from ..backends.conventions import IMPLIED, Route, Routes, Slot
from ..core.roles import role_of
from ..core.tensors import Array, kind_of
from ..errors import UsageError
from ..phrases import listed
from . import samples
from .given import in_right_kinds
from .shipped import ROWS, ShippedModel
from .slots import layout, matched, slot_for
from .variations import FIRST_PLAIN_ID

# Of an input that we make. Two seconds of video at 1080p have fewer.
MAX_ELEMENTS = 1 << 29
# For the axes that neither side fixes. Unequal sizes keep the outputs' axes apart.
FREE_SIZES = {"tokens": 23, "target": 11, "image": 64, "features": 25}
GIVE_INPUTS = "give --inputs FILE, an .npz or .json file with a tensor under each input's name"
_NAMES = {
    "tokens": "input_ids",
    "target": "decoder_input_ids",
    "mask": "attention_mask",
    "types": "token_type_ids",
    "waveform": "input_values",
}


@dataclass(frozen=True)
class First:
    inputs: dict[str, Any]
    routes: tuple[Routes, Routes]  # for each side: from its own names to these
    origin: str

    def __str__(self) -> str:
        shown = (f"{name} {getattr(value, 'shape', '')}" for name, value in self.inputs.items())
        return f"{', '.join(map(str.strip, shown)) or 'none'}, {self.origin}"


def first_input(
    sides: tuple[ShippedModel, ShippedModel],
    given: Any = None,
    *,
    every: bool = False,
    positions: bool = True,
) -> First:
    """`given` is tensors, or texts.

    With `every`, optional images and sounds are given too, in the very sizes that are declared.
    With `positions`, a side that can do without them is given those that the other needs.
    """
    texts = given if isinstance(given, list) else None
    if given is None or texts:
        inputs, origin = _made(sides, [*_shared(sides, every, positions)], texts, every)
    else:
        given = in_right_kinds(given, [side.interface.slots for side in sides])
        inputs, origin = _completed(given, sides), "as given"
    slots = [_slot_of(name, value) for name, value in inputs.items()]
    pairs = [matched(slots, side.interface.slots) for side in sides]
    for side, own in zip(sides, pairs):
        for slot in (slot for slot in slots if slot.name not in own and slot.name in inputs):
            values = np.unique(inputs.pop(slot.name)).tolist()
            if (slot.role, values) not in (("mask", [1]), ("types", [0])):
                raise UsageError(f"there is no input {slot.name!r}: {side}; rename it or drop it")
        taken = [slot.name for slot in own.values()]
        if missing := [s.name for s in side.interface.slots if s.required and s.name not in taken]:
            raise UsageError(
                f"nothing is given for {listed(missing)}: {side}; add it to the inputs"
            )
    routes = [_routes(side, own, inputs) for side, own in zip(sides, pairs)]
    return First(inputs, (routes[0], routes[1]), origin)


def _completed(inputs: dict[str, Any], sides: tuple[ShippedModel, ShippedModel]) -> dict[str, Any]:
    """With a mask and segments if both sides take them, so that `probe` can vary those."""
    roles = {_slot_of(name, value).role: value for name, value in inputs.items()}
    pads = {side.interface.ids.get("pad") for side in sides}
    if "tokens" not in roles or pads.intersection(backends.export(roles["tokens"]).data.flat):
        return inputs
    shape = backends.export(roles["tokens"]).shape
    for role in ("mask", "types") if len(shape) == 2 else ():
        if role not in roles and all(side.takes(role) for side in sides):
            inputs[_NAMES[role]] = np.full(shape, int(role == "mask"))
    return inputs


def _slot_of(name: str, value: Any) -> Slot:
    if not backends.is_tensor(value):
        return Slot(name, "text")
    tensor = backends.export(value)
    return slot_for(name, tensor.dtype, tensor.shape)


def _routes(side: ShippedModel, pairs: Mapping[str, Slot], inputs: Mapping[str, Any]) -> Routes:
    """In the order of the side's own inputs."""
    names = {slot.name: name for name, slot in pairs.items() if name in inputs}
    return {
        slot.name: Route(name, layout(tuple(getattr(inputs[name], "shape", ())), slot.shape))
        for slot in side.interface.slots
        if (name := names.get(slot.name))
    }


def _shared(
    sides: tuple[ShippedModel, ShippedModel], every: bool, positions: bool
) -> Iterator[Slot]:
    """What both take, with all that either says of it."""
    ref, cand = (side.interface.slots for side in sides)
    pairs = matched(ref, cand)
    lone = [slot for slot in ref if slot.name not in pairs]
    lone += [slot for slot in cand if slot not in pairs.values()]
    if any(slot.required for slot in lone):
        raise UsageError(
            f"{sides[0]}, but {sides[1]}, so they are models for different tasks; name two "
            f"models of one kind or, if they are, {GIVE_INPUTS}"
        )
    for slot, other in ((slot, pairs[slot.name]) for slot in ref if slot.name in pairs):
        usual = slot.role in ("mask", "types", "text") and other.role == slot.role
        # Left to itself, a model may count from another number than we would tell its graph.
        usual |= positions and slot.name == other.name and "positions" in (slot.role, other.role)
        if slot.required or other.required or usual or (every and slot.shape and other.shape):
            rigid = sides[1].interface.rigid and not sides[0].interface.rigid
            yield _merged(slot, other, rigid)


def _merged(slot: Slot, other: Slot, other_rules: bool) -> Slot:
    if not slot.shape or (other.role == "waveform" and len(slot.shape) == len(other.shape)):
        slot, other, other_rules = other._replace(name=slot.name), slot, not other_rules
    theirs = [other.shape[axis] for axis in layout(other.shape, slot.shape)] or other.shape
    if len(theirs) == len(slot.shape):
        shape = (b or a if other_rules else a or b for a, b in zip(slot.shape, theirs))
        slot = slot._replace(shape=tuple(shape))
    size = min(filter(None, (slot.size, other.size)), default=0)
    dtype = "int64" if slot.role in ("tokens", "target", *IMPLIED) else slot.dtype
    plain = role_of(slot.name, dtype, slot.shape) == slot.role
    name = slot.name if plain else _NAMES.get(slot.role, slot.name)
    return slot._replace(name=name, size=size, dtype=dtype)


def _made(
    sides: tuple[ShippedModel, ShippedModel],
    slots: list[Slot],
    texts: list[str] | None,
    declared: bool,
) -> tuple[dict[str, Any], str]:
    if unknown := [slot.name for slot in slots if not slot.shape and slot.role != "text"]:
        raise UsageError(f"neither model declares what {unknown[0]!r} holds; {GIVE_INPUTS}")
    rows = next((slot.shape[0] for slot in slots if slot.shape and slot.shape[0]), ROWS)
    inputs: dict[str, Any] = {}
    origins, rigid = [], declared or any(side.interface.rigid for side in sides)
    for slot in sorted(slots, key=lambda slot: slot.role in IMPLIED):
        if slot.role == "text":
            inputs[slot.name] = texts or [samples.TEXTS[0].partition(",")[0]]
            origins.append("text")
        elif slot.role in IMPLIED:
            inputs.setdefault(slot.name, _implied(slot, next(iter(inputs.values())).shape))
        elif found := next(
            filter(None, (_processed(s, slot, rows, texts, rigid) for s in sides)), None
        ):
            masks = [each.name for each in slots if each.role == "mask"][: len(found[1]) - 1]
            inputs.update(zip([slot.name, *masks], found[1]))
            origins.append(found[0])
        elif texts and slot.role == "tokens":
            raise UsageError(f"neither model has a tokenizer for the texts; {GIVE_INPUTS}")
        else:
            inputs[slot.name] = _drawn(slot, rows, sides)
    ordered = {slot.name: inputs[slot.name] for slot in slots}
    return ordered, f"from {' and '.join(origins) or 'what the models declare'}"


def _implied(slot: Slot, shape: tuple[int, ...]) -> Array:
    rows = shape[0], shape[-1] if len(shape) == 3 and shape[1] == 1 else shape[1]
    if slot.role == "positions":
        return np.tile(np.arange(rows[1]), (rows[0], 1))
    return np.full(rows, int(slot.role == "mask"))


def _length(slot: Slot, sides: tuple[ShippedModel, ...]) -> int:
    limits = [side.interface.longest - 2 for side in sides if side.interface.longest > 2]
    return slot.shape[-1] or min([FREE_SIZES[slot.role], *limits])


def _processed(
    side: ShippedModel, slot: Slot, rows: int, texts: list[str] | None, rigid: bool
) -> tuple[str, list[Array]] | None:
    """Where it came from, and the input, with its mask if it is padded."""
    if slot.role == "tokens" and (tokenizer := side.tokenizers.get("tokenizer")) is not None:
        length = _length(slot, (side,))
        cut = {} if texts else {"truncation": True, "max_length": length}
        long = [" ".join([text] * (length // len(text.split()) + 1)) for text in samples.TEXTS]
        ids = [list(tokenizer(text, **cut)["input_ids"]) for text in texts or long]
        width, pad = max(map(len, ids)), side.interface.ids.get("pad", 0)
        real = np.arange(width) < np.array(list(map(len, ids)))[:, None]
        made = [np.array([row + [pad] * (width - len(row)) for row in ids]), real.astype(int)]
        source = f"text through the {side.label}'s tokenizer"
    elif slot.role in ("image", "waveform", "features") and slot.required:
        made = [backends.export(each).values() for each in side.preprocess(slot).values()][:1]
        made = [each.transpose(layout(each.shape, slot.shape) or range(each.ndim)) for each in made]
        sample = "a picture" if slot.role == "image" else "speech"
        source = f"{sample} through the {side.label}'s processor"
    else:
        return None
    made = made if texts else [each[np.arange(rows) % len(each)] for each in made]
    fits = made and len(made[0].shape) == len(slot.shape) and made[0].size
    # A config's image size is the one that it was trained on, and may not be the processor's.
    sizes = slot.shape if rigid or slot.role != "image" else slot.shape[:2]
    if not fits or any(size not in (None, own) for size, own in zip(sizes, made[0].shape)):
        return None
    return None if slot.size and made[0].max() >= slot.size else (source, made)


def _drawn(slot: Slot, rows: int, sides: tuple[ShippedModel, ShippedModel]) -> Array:
    random = np.random.default_rng(list(slot.name.encode()))
    free = len(samples.speech(0)) if slot.role == "waveform" else FREE_SIZES.get(slot.role, 1)
    shape = rows, *(size or free for size in slot.shape[1:])
    if math.prod(shape) > MAX_ELEMENTS:
        raise UsageError(
            f"{slot.name} is declared with the shape {shape}, and the limit is {MAX_ELEMENTS:,} "
            f"elements; check the model, or {GIVE_INPUTS}"
        )
    if slot.role in ("tokens", "target"):
        return _tokens(slot, rows, sides, random)
    if slot.role == "waveform":
        return np.stack([np.resize(samples.speech(row), shape[1:]) for row in range(rows)])
    if kind_of(slot.dtype) != "float":
        return random.integers(0, slot.size or (256 if slot.role == "image" else 2), shape).astype(
            slot.dtype
        )
    return random.standard_normal(shape, np.float32)


def _tokens(
    slot: Slot, rows: int, sides: tuple[ShippedModel, ShippedModel], random: np.random.Generator
) -> Array:
    if not slot.size:
        raise UsageError(f"neither model declares the vocabulary of {slot.name!r}; {GIVE_INPUTS}")
    ids = {k: v for side in sides[::-1] for k, v in side.interface.ids.items() if v < slot.size}
    lowest = FIRST_PLAIN_ID if slot.size > 2 * FIRST_PLAIN_ID else 0
    plain = np.setdiff1d(np.arange(lowest, slot.size), list(ids.values()))
    tokens = random.choice(plain, (rows, _length(slot, sides)))
    # A decoder may start from the padding's id, which the other library would hide.
    if (start := ids.get("start" if slot.role == "target" else "bos")) not in (
        None,
        ids.get("pad"),
    ):
        tokens[:, 0] = start
    if slot.role == "tokens" and ids.get("eos") not in (None, ids.get("pad")):
        tokens[:, -1] = ids["eos"]
    return tokens[0] if len(slot.shape) == 1 else tokens
