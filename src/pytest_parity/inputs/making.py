"""Values for two models' inputs: a sample through a tokenizer or a processor, or else drawn."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import backends
from ..backends.conventions import IMPLIED, Slot
from ..core.roles import Role
from ..core.tensors import Array, kind_of
from ..errors import UsageError
from . import samples
from .declared import GIVE_INPUTS, Models
from .fields import FLOATS, IDS
from .shipped import ROWS, ShippedModel
from .slots import layout
from .variations import plain_ids

# Of an input that we make. Two seconds of video at 1080p have fewer.
MAX_ELEMENTS = 1 << 29
# For the axes that neither side fixes. Unequal sizes keep the outputs' axes apart.
FREE_SIZES = {"tokens": 23, "target": 11, "image": 64, "features": 25}
# A mask that hides nothing, and a single segment.
NEUTRAL_VALUES: dict[Role, int] = {"mask": 1, "types": 0}


@dataclass(frozen=True)
class _Processed:
    """A sample, as a model's own tokenizer or processor has prepared it."""

    origin: str
    values: Array
    mask: Array | None = None

    def in_rows(self, rows: int) -> _Processed:
        in_turn = np.arange(rows) % len(self.values)
        mask = None if self.mask is None else self.mask[in_turn]
        return _Processed(self.origin, self.values[in_turn], mask)


def make_inputs(
    models: Models, slots: list[Slot], texts: list[str] | None, *, declared_sizes: bool
) -> tuple[dict[str, Any], str]:
    """A value for each slot, and where they came from. `texts` are the user's."""
    _require_shapes(slots)
    is_rigid = declared_sizes or any(model.interface.rigid for model in models)
    maker = _InputMaker(models, slots, texts, is_rigid)
    # A mask and the like take their shape from another input, so they come last.
    for slot in sorted(slots, key=lambda slot: slot.role in IMPLIED):
        maker.fill(slot)
    inputs = {slot.name: maker.inputs[slot.name] for slot in slots}
    origin = " and ".join(maker.origins) or "what the models declare"
    return inputs, f"from {origin}"


def _require_shapes(slots: list[Slot]) -> None:
    for slot in slots:
        if not slot.shape and slot.role != "text":
            raise UsageError(f"neither model declares what {slot.name!r} holds; {GIVE_INPUTS}")


class _InputMaker:
    def __init__(
        self, models: Models, slots: list[Slot], texts: list[str] | None, is_rigid: bool
    ) -> None:
        self.models, self.texts, self.is_rigid = models, texts, is_rigid
        self.rows = next((slot.shape[0] for slot in slots if slot.shape and slot.shape[0]), ROWS)
        self.mask_name = next((slot.name for slot in slots if slot.role == "mask"), None)
        self.tokens_name = next((slot.name for slot in slots if slot.role == "tokens"), None)
        self.inputs: dict[str, Any] = {}
        self.origins: list[str] = []

    def fill(self, slot: Slot) -> None:
        if slot.role == "text":
            self.inputs[slot.name] = self.texts or [samples.PROMPT]
            self.origins.append("text")
        elif slot.role in IMPLIED:
            if slot.name not in self.inputs:  # a tokenizer gives its own mask
                self.inputs[slot.name] = _implied(slot, self._shape_to_follow(slot))
        elif processed := self._processed(slot):
            self.inputs[slot.name] = processed.values
            if processed.mask is not None and self.mask_name is not None:
                self.inputs[self.mask_name] = processed.mask
            self.origins.append(processed.origin)
        elif self.texts and slot.role == "tokens":
            raise UsageError(f"neither model has a tokenizer for the texts; {GIVE_INPUTS}")
        else:
            self.inputs[slot.name] = _drawn(slot, self.rows, self.models)

    def _shape_to_follow(self, slot: Slot) -> tuple[int, ...]:
        """That of the tokens, or else of the first input with positions. A timestep has none."""
        tokens = [self.inputs[self.tokens_name]] if self.tokens_name else []
        for value in (*tokens, *self.inputs.values()):
            if isinstance(value, np.ndarray) and value.ndim > 1:
                return tuple(value.shape)
        raise UsageError(f"no other input shows the shape of {slot.name!r}; {GIVE_INPUTS}")

    def _processed(self, slot: Slot) -> _Processed | None:
        """By the first model whose result fits the slot."""
        for model in self.models:
            if slot.role == "tokens":
                processed = _tokenized(model, slot, self.texts)
            else:
                processed = _preprocessed(model, slot)
            if processed is None:
                continue
            if not self.texts:  # each of the user's texts is a row
                processed = processed.in_rows(self.rows)
            if self._fits(processed.values, slot):
                return processed
        return None

    def _fits(self, values: Array, slot: Slot) -> bool:
        if not values.size or values.ndim != len(slot.shape):
            return False
        if slot.size and values.max() >= slot.size:
            return False
        declared = slot.shape
        if slot.role == "image" and not self.is_rigid:
            # A config's image size is the one that it was trained on, and may not be the
            # processor's.
            declared = declared[:2]
        return all(size in (None, actual) for size, actual in zip(declared, values.shape))


def _implied(slot: Slot, shape: tuple[int, ...]) -> Array:
    has_one_channel = len(shape) == 3 and shape[1] == 1
    rows = shape[0]
    length = shape[2] if has_one_channel else shape[1]
    if slot.role == "positions":
        return np.tile(np.arange(length), (rows, 1))
    return np.full((rows, length), NEUTRAL_VALUES[slot.role])


def _token_count(slot: Slot, *models: ShippedModel) -> int:
    if declared := slot.shape[-1]:
        return declared
    longest = [model.interface.longest for model in models]
    return min([FREE_SIZES[slot.role], *(limit - 2 for limit in longest if limit > 2)])


def _tokenized(model: ShippedModel, slot: Slot, texts: list[str] | None) -> _Processed | None:
    tokenizer = model.tokenizers.get("tokenizer")
    if tokenizer is None:
        return None
    if texts:
        encodings = [tokenizer(text) for text in texts]
    else:
        length = _token_count(slot, model)
        long_texts = [_repeated(text, length) for text in samples.TEXTS]
        encodings = [tokenizer(text, truncation=True, max_length=length) for text in long_texts]
    rows = [list(encoding["input_ids"]) for encoding in encodings]
    ids, mask = _padded(rows, model.interface.ids.get("pad", 0))
    return _Processed(f"text through the {model.label}'s tokenizer", ids, mask)


def _repeated(text: str, words: int) -> str:
    """So often that it has more than so many words."""
    times = words // len(text.split()) + 1
    return " ".join([text] * times)


def _padded(rows: list[list[int]], pad: int) -> tuple[Array, Array]:
    """The ids, padded on the right, and their mask."""
    lengths = [len(row) for row in rows]
    width = max(lengths)
    ids = np.array([row + [pad] * (width - len(row)) for row in rows])
    real = np.arange(width) < np.array(lengths)[:, None]
    return ids, real.astype(int)


def _preprocessed(model: ShippedModel, slot: Slot) -> _Processed | None:
    if slot.role not in FLOATS or not slot.required:
        return None
    results = list(model.preprocess(slot).values())
    if not results:
        return None
    values = backends.export(results[0]).values()
    if order := layout(values.shape, slot.shape):
        values = values.transpose(order)
    sample = "a picture" if slot.role == "image" else "speech"
    return _Processed(f"{sample} through the {model.label}'s processor", values)


def _drawn(slot: Slot, rows: int, models: Models) -> Array:
    random = np.random.default_rng(list(slot.name.encode()))
    shape = _shape_to_draw(slot, rows)
    if slot.role in IDS:
        return _drawn_tokens(slot, rows, models, random)
    if slot.role == "waveform":
        return np.stack([np.resize(samples.speech(row), shape[1:]) for row in range(rows)])
    if kind_of(slot.dtype) == "float":
        return random.standard_normal(shape, np.float32)
    usual_size = 256 if slot.role == "image" else 2
    return random.integers(0, slot.size or usual_size, shape).astype(slot.dtype)


def _shape_to_draw(slot: Slot, rows: int) -> tuple[int, ...]:
    free = len(samples.speech(0)) if slot.role == "waveform" else FREE_SIZES.get(slot.role, 1)
    shape = rows, *(size or free for size in slot.shape[1:])
    if math.prod(shape) > MAX_ELEMENTS:
        raise UsageError(
            f"{slot.name} is declared with the shape {shape}, and the limit is {MAX_ELEMENTS:,} "
            f"elements; check the model, or {GIVE_INPUTS}"
        )
    return shape


def _drawn_tokens(slot: Slot, rows: int, models: Models, random: np.random.Generator) -> Array:
    if not slot.size:
        raise UsageError(f"neither model declares the vocabulary of {slot.name!r}; {GIVE_INPUTS}")
    special = _special_ids(models, slot.size)
    plain = plain_ids(slot.size, list(special.values()))
    tokens = random.choice(plain, (rows, _token_count(slot, *models)))
    # A decoder may start from the padding's id, which the other library would hide.
    unusable = None, special.get("pad")
    start = special.get("start" if slot.role == "target" else "bos")
    if start not in unusable:
        tokens[:, 0] = start
    if slot.role == "tokens" and special.get("eos") not in unusable:
        tokens[:, -1] = special["eos"]
    return tokens[0] if len(slot.shape) == 1 else tokens


def _special_ids(models: Models, size: int) -> dict[str, int]:
    """By their use, such as "pad". Where both models name one, the reference's holds."""
    special: dict[str, int] = {}
    for model in models:
        for use, token in model.interface.ids.items():
            if token < size:
                special.setdefault(use, token)
    return special
