"""Inputs for a transformers model that takes pictures or sound beside its text.

They are made from the model and its config alone, with no processor and no tokenizer. A *tower* is
the part that encodes such an input, and a *placeholder* is a token whose place its output takes.
"""

from __future__ import annotations

import inspect
import re
from contextlib import suppress
from itertools import product
from typing import Any, Callable, Collection, Iterator, NamedTuple, Sequence

import numpy as np
import torch

from ....core.tensors import Array
from ..snapshot import keeping_state
from ..state import keeping_rng
from .transformers_inputs import parts_of, setting, special_ids, text_config
from .transformers_media import (
    ROWS,
    TEXT_LENGTH,
    Form,
    picture_forms,
    robot_inputs,
    sound_forms,
    video_forms,
)

_BEFORE = 3  # tokens of text before the placeholders
_AFTER = TEXT_LENGTH - _BEFORE - 2
_MOST_PLACEHOLDERS = 8192
_OF_A_WRONG_COUNT = re.compile("tokens.*(features|match)|cannot be broadcast to indexing")
# As `mm_token_type_ids` marks a placeholder of each medium. Text is 0.
_TOKEN_TYPES = {"image": 1, "video": 2, "audio": 3}
# In the names of a config's fields and a model's methods. A video may come as `pixel_values`.
_WORDS = {"image": ("image", "video"), "video": ("video",), "audio": ("audio",)}
_FORMS: dict[str, Callable[[Any, Collection[str]], Iterator[Form]]] = {
    "image": picture_forms,
    "video": video_forms,
    "audio": sound_forms,
}


class _Attachment(NamedTuple):
    """A picture, a video or a sound for each row."""

    medium: str
    form: Form
    placeholders: int  # in each row


def tower_inputs(model: Any, text: str = "input_ids") -> dict[str, Array] | None:
    """Seeded keywords for `forward`: two rows of text, each with an input for every tower.

    Floats are float32. None if the model has no tower beside its text, or took no form of input.
    The model is run a few times, and left as it was. `text` names the input that it must have:
    with "decoder_input_ids", a model will do whose whole encoder is a tower.
    """
    maker = _TowerInputs(model)
    if text not in maker.taken:
        return None
    attachments = list(filter(None, map(maker.attachment, maker.media())))
    if not attachments:
        return None
    together = maker.inputs(attachments)
    if len(attachments) == 1 or maker.refusal(together) is None:
        return together
    return maker.inputs(attachments[:1])


class _TowerInputs:
    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config
        self.configs = [self.config, *(part for _, part in parts_of(self.config))]
        self.taken = _inputs_of(model)

    def media(self) -> list[str]:
        """A video goes through the tower for pictures, unless it has weights of its own."""
        has_own = any("video" in name for name, _ in self.model.named_parameters())
        if has_own or "pixel_values" not in self.taken:
            return ["image", "video", "audio"]
        return ["image", "audio"]

    def attachment(self, medium: str) -> _Attachment | None:
        """The first form that the model takes."""
        for form in _FORMS[medium](self.config, self.taken):
            attachment = _Attachment(medium, form, self._placeholders(medium, form))
            refusal = self.refusal(self.inputs([attachment]))
            if refusal is None:
                return attachment
            for count in _counts_in(refusal) if attachment.placeholders else ():
                attachment = attachment._replace(placeholders=count)
                if self.refusal(self.inputs([attachment])) is None:
                    return attachment
        return None

    def refusal(self, inputs: Form) -> str | None:
        """The message of the error that the model raises, if it does."""
        try:
            self._run(self.model, inputs)
        except Exception as error:  # a wrong shape may raise anything
            return str(error)
        return None

    def _run(self, function: Any, inputs: Form) -> Any:
        tensors = {name: self._tensor(value) for name, value in inputs.items()}
        with keeping_rng(), keeping_state(self.model), torch.no_grad():
            return function(**tensors)

    def _tensor(self, value: Array) -> Any:
        dtype = self.model.dtype if value.dtype.kind == "f" else None
        return torch.tensor(value, dtype=dtype, device=self.model.device)

    def _placeholder(self, medium: str) -> int | None:
        by_text: dict[str, int] = setting("vocabulary_map", self.config) or {}
        names = (f"{word}_token_{ending}" for word in _WORDS[medium] for ending in ("id", "index"))
        stated = self._token(*names)
        return by_text.get(f"<{medium}>", stated)

    def _token(self, *names: str) -> int | None:
        ids = (setting(name, *self.configs) for name in names)
        return next((token for token in ids if token is not None), None)

    def _placeholders(self, medium: str, form: Form) -> int:
        """As many as the tower gives vectors. Some models take fewer, and drop the rest unsaid."""
        if self._placeholder(medium) is None and "image_embeds_position_mask" not in self.taken:
            return 0
        for word, owner in product(_WORDS[medium], (self.model, self.model.base_model)):
            with suppress(Exception):  # the model's own error may then tell the number
                encode = getattr(owner, f"get_{word}_features")
                features = self._run(encode, _as_arguments(encode, form))
                return max(_vectors_in(features) // ROWS, 1)
        return 2  # a lone one is taken as still to be expanded, by some

    def inputs(self, attachments: Sequence[_Attachment]) -> Form:
        types = [0] * _BEFORE
        for attachment in attachments:
            types += [_TOKEN_TYPES[attachment.medium]] * attachment.placeholders + [0, 0]
        token_types = np.array([types + [0] * _AFTER] * ROWS, "int64")
        ids = self._text(token_types.shape[1])
        for attachment in attachments:
            self._mark(ids, attachment.medium, token_types[0])
        inputs = {"input_ids": ids, **self._beside_text(token_types)}
        for attachment in attachments:
            inputs.update(attachment.form)
        if "aspect_ratio_mask" in inputs:  # every token may attend to the tiles that are used
            tiles = inputs["aspect_ratio_mask"][:, None]
            inputs["cross_attention_mask"] = tiles.repeat(ids.shape[1], axis=1)
        return {name: value for name, value in inputs.items() if name in self.taken}

    def _mark(self, ids: Array, medium: str, token_types: Array) -> None:
        """Puts in the placeholders, between the tokens that open and close them, if any."""
        places = np.flatnonzero(token_types == _TOKEN_TYPES[medium])
        if not places.size:
            return
        words = [medium] if medium == "audio" else [medium, "vision"]
        marks = [
            (places, self._placeholder(medium)),
            (places[0] - 1, self._token(*(f"{word}_start_token_id" for word in words))),
            (places[-1] + 1, self._token(*(f"{word}_end_token_id" for word in words))),
        ]
        for place, token in marks:
            # A small model's config may still have the ids of the large one.
            if token is not None and (place is places or token < self._vocabulary()):
                ids[:, place] = token

    def _vocabulary(self) -> int:
        return int(setting("vocab_size", text_config(self.config), *self.configs) or 100)

    def _beside_text(self, token_types: Array) -> Form:
        is_picture = (token_types == _TOKEN_TYPES["image"]).astype("int64")
        inputs = {
            "attention_mask": np.ones_like(token_types),
            "mm_token_type_ids": token_types,
            "image_embeds_position_mask": is_picture,
            "image_attention_mask": np.ones((*token_types.shape, 1), bool),
            "bbox": np.sort(np.random.RandomState(0).randint(100, size=(*token_types.shape, 4))),
            "qformer_input_ids": self._text(_AFTER),
        }
        # Where a picture's tokens attend to each other both ways, this says which they are.
        if is_picture.any() and not setting("type_vocab_size", text_config(self.config)):
            inputs["token_type_ids"] = is_picture
        if "return_loss" in self.taken or "bool_masked_pos" in self.taken:
            del inputs["image_attention_mask"]  # here it is of the picture's own patches
        if "input_ids" not in self.taken:
            del inputs["attention_mask"]  # and here this is
        # A decoder that denoises a block of text would otherwise draw its own.
        block = setting("canvas_length", self.config)
        if block or setting("is_encoder_decoder", self.config, text_config(self.config)):
            inputs["decoder_input_ids"] = self._text(block or _AFTER)
        return {**inputs, **robot_inputs(self.config)}

    def _text(self, length: int) -> Array:
        """Ids to which the config gives no meaning. They come from the start of the vocabulary,
        since the tokens of other media lie at its end."""
        size = self._vocabulary()
        plain = sorted(set(range(4, min(size, 1000))) - _named_ids(self.configs))
        ids: Array = np.random.RandomState(0).choice(plain, (ROWS, length)).astype("int64")
        end = special_ids(self.config).get("eos")
        # A model of two towers takes a text's vector from its end token.
        if "return_loss" in self.taken and end is not None and end < size:
            ids[:, -1] = end
        return ids


def _inputs_of(model: Any) -> set[str]:
    """With its encoder's, if that takes the text and is handed the further keywords."""
    taken = set(inspect.signature(model.forward).parameters)
    encoder = getattr(model.base_model, "encoder", None)
    if "kwargs" in taken and "pixel_values" not in taken and isinstance(encoder, torch.nn.Module):
        handed_on = set(inspect.signature(encoder.forward).parameters)
        if {"input_ids", "pixel_values"} <= handed_on:
            return taken | handed_on
    return taken


def _as_arguments(function: Any, form: Form) -> Form:
    """The picture or the sound goes first, under whatever name the function has for it."""
    first, *others = inspect.signature(function).parameters
    main, *companions = form
    return {first: form[main], **{name: form[name] for name in companions if name in others}}


def _vectors_in(features: Any) -> int:
    if torch.is_tensor(features):
        return int(features.shape[:-1].numel())
    if hasattr(features, "keys"):
        pooled = features.get("pooler_output")
        return _vectors_in(features[0] if pooled is None else pooled)
    return sum(map(_vectors_in, features))


def _counts_in(message: str) -> list[int]:
    """Of placeholders in a row, from an error such as "tokens: 4, features: 32"."""
    if not _OF_A_WRONG_COUNT.search(message):
        return []
    numbers = dict.fromkeys(int(number) for number in re.findall(r"\d+", message))
    counts = [number // ROWS for number in numbers if number % ROWS == 0]
    return [count for count in counts if 0 < count <= _MOST_PLACEHOLDERS]


def _named_ids(configs: Sequence[Any]) -> set[int]:
    fields = (field for config in configs for field in vars(config).items())
    return {
        value for name, value in fields if name.endswith(("_id", "_index")) and type(value) is int
    }
