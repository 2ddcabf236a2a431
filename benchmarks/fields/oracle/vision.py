"""What users do with classifiers of pictures, and with models of text and pictures."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import transformers

from benchmarks.fields.oracle.effects import Results
from benchmarks.fields.oracle.samples import (
    CHATS,
    LONG,
    PROMPTS,
    noise,
    picture,
    pictures,
    random_ids,
)
from benchmarks.fields.oracle.tasks import (
    FEW_TOKENS,
    generated,
    use_generation,
    use_labels,
    use_named_class,
    use_very_long_text,
)
from benchmarks.fields.oracle.tokenizing import use_tokenizer


def use_image_classifier(folder: Path) -> Results:
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    yield from use_image_processor(processor)

    batch = processor(pictures(), return_tensors="pt")
    yield "forward", model(**batch, output_hidden_states=True)
    yield "forward, a larger picture", model(noise(1, 3, 48, 64), interpolate_pos_encoding=True)
    yield from use_named_class(folder, model, batch)
    yield from use_labels(model, batch)
    pipeline = transformers.pipeline("image-classification", str(folder))
    yield "pipeline", pipeline([*pictures(), picture(20, 30, "L")])


def use_vision_language_model(folder: Path) -> Results:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    yield from use_image_processor(processor.image_processor)

    chats = [_about(image, prompt) for image, prompt in zip(pictures(), PROMPTS)]
    tensors = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    batch = processor.apply_chat_template(
        chats, add_generation_prompt=True, processor_kwargs={"padding": True}, **tensors
    )
    yield "chats with pictures", batch
    yield "forward", model(**batch)
    two_pictures = processor.apply_chat_template(_long_chat(), **tensors)
    yield "a chat with two pictures", two_pictures
    for prompting in (False, True):
        as_text = processor.apply_chat_template(_long_chat(), add_generation_prompt=prompting)
        yield "chat as text", as_text
    yield "forward, two pictures", model(**two_pictures)
    # Picture tokens are added last, and stand for nothing without a picture.
    long_ids = random_ids(processor.tokenizer.vocab_size, 1, 2 * LONG)
    yield "forward, long text", model(input_ids=long_ids)
    yield "processor, text alone", processor(text=PROMPTS, padding=True)
    yield from use_tokenizer(processor.tokenizer)

    yield from use_named_class(folder, model, batch)
    yield from use_generation(model, batch)
    yield "generate from nothing", generated(model, {}, max_new_tokens=FEW_TOKENS)
    unmasked = {name: value for name, value in batch.items() if name != "attention_mask"}
    yield "generate with no mask", generated(model, unmasked, max_new_tokens=FEW_TOKENS)
    pipeline = transformers.pipeline("image-text-to-text", str(folder))
    replies = pipeline(text=chats[0], max_new_tokens=6, return_full_text=False)
    yield "pipeline", [reply["generated_text"] for reply in replies]
    yield from use_very_long_text(model, processor.tokenizer.vocab_size)


def use_image_processor(processor) -> Results:
    for image in pictures():
        yield f"processor, a picture of {image.size}", processor(image)
    yield "processor, an array", processor(np.asarray(picture(40, 24)))
    for mode in ("L", "RGBA", "P", "CMYK"):
        yield f"processor, mode {mode}", _unless_refused(processor, picture(40, 24, mode))


def _unless_refused(call: Callable, *args):
    """Some processors take only RGB. To start or to stop refusing is a difference too."""
    try:
        return call(*args)
    except ValueError:
        return "refused"


def _about(image, prompt: str) -> list[dict]:
    content = [{"type": "image", "image": image}, {"type": "text", "text": prompt}]
    return [{"role": "user", "content": content}]


def _long_chat() -> list[dict]:
    chat = []
    for message in CHATS[-1]:
        content = [{"type": "text", "text": message["content"]}]
        if message["role"] == "user":
            content.append({"type": "image", "image": picture(90, 20 + len(chat))})
        chat.append({"role": message["role"], "content": content})
    return chat
