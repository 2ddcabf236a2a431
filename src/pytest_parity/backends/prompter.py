"""Chats with pictures or speech, made into a model's inputs by a processor of transformers'."""

from __future__ import annotations

import copy
from typing import Any, Dict, List, Mapping

from .processors import as_raw, called, changed, held_parts, rate_of, tensor_option

# Turns as transformers' chat templates take them. A picture or a sound is an array, as in
# `{"role": "user", "content": [{"type": "image", "image": array}]}`.
Chat = List[Dict[str, Any]]

# How a prompt is written, the most faithful first. Older processors have no template, and those
# of two towers have no placeholder either.
WAYS = ("template", "placeholders", "text")
_PART_FOR = {"image": "image_processor", "audio": "feature_extractor"}


class Prompter:
    """It stays in its model's interpreter."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def media(self) -> list[str]:
        """Of "image" and "audio", those that it takes."""
        parts = held_parts(self._processor)
        return [medium for medium, part in _PART_FOR.items() if part in parts]

    def with_settings(self, changes: Mapping[str, Any]) -> Prompter:
        """By their flat names, such as "processor.patch_size" or "image_processor.size.height"."""
        processor = copy.copy(self._processor)
        for holder, part in held_parts(processor).items():
            setattr(processor, holder, changed(part, holder, changes))
        for name, value in changes.items():
            holder, _, field = name.partition(".")
            if holder == "processor":
                setattr(processor, field, value)
        return Prompter(processor)

    def halved(self) -> Prompter:
        """With half the `size`, so that a processor that cuts tiles makes fewer."""
        part = self._processor.image_processor
        sizes = dict(part.to_dict()["size"])
        halves = {f"image_processor.size.{name}": size // 2 for name, size in sizes.items() if size}
        return self.with_settings(halves)

    def encode(self, chats: list[Chat], way: str, padding_side: str | None) -> dict[str, Any]:
        """A row for each chat. Raises whatever the processor does."""
        options = self._of_the_text([self._written(chat, way) for chat in chats], padding_side)
        sounds = [sound for chat in chats for sound in _items(chat, "audio")]
        if sounds:
            options.update(audio=sounds, sampling_rate=rate_of(self._processor.feature_extractor))
        pictures = [_items(chat, "image") for chat in chats]
        if not any(pictures):
            return called(self._processor, **options)
        try:
            return called(self._processor, images=pictures, **options)
        except (ValueError, TypeError, AttributeError):  # it takes one flat list
            flat = [picture for row in pictures for picture in row]
            return called(self._processor, images=flat, **options)

    def _of_the_text(self, texts: list[str], padding_side: str | None) -> dict[str, Any]:
        options: dict[str, Any] = {"text": texts, "return_tensors": tensor_option()}
        if len(texts) > 1:
            options["padding"] = True
        if padding_side:
            options["padding_side"] = padding_side
        start = self._processor.tokenizer.bos_token
        if start and texts[0].startswith(start):  # the template has put it there
            options["add_special_tokens"] = False
        return options

    def _written(self, chat: Chat, way: str) -> str:
        if way == "template":
            is_a_question = chat[-1]["role"] == "user"
            written = self._processor.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=is_a_question
            )
            return str(written)
        pieces = []
        for turn in chat:
            for item in turn["content"]:
                if item["type"] == "text":
                    pieces.append(item["text"])
                elif way == "placeholders":
                    pieces.append(self._placeholder(item["type"]))
        return " ".join(pieces)

    def _placeholder(self, medium: str) -> str:
        token = getattr(self._processor, f"{medium}_token", None)
        if token is None:
            raise ValueError(f"the processor has no {medium}_token")
        return str(token)


def _items(chat: Chat, medium: str) -> list[Any]:
    items = (item for turn in chat for item in turn["content"])
    return [as_raw(item[medium]) for item in items if item["type"] == medium]
