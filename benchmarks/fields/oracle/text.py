"""What users do with language models, translators and classifiers of text."""

from __future__ import annotations

from pathlib import Path

import torch
import transformers

from benchmarks.fields.oracle.effects import Results
from benchmarks.fields.oracle.samples import CHATS, LONG, LONG_TEXT, PROMPTS, random_ids
from benchmarks.fields.oracle.tasks import (
    FEW_TOKENS,
    generated,
    use_generation,
    use_labels,
    use_named_class,
    use_very_long_text,
)
from benchmarks.fields.oracle.tokenizing import use_chat_template, use_tokenizer


def use_language_model(folder: Path, longest: int = LONG) -> Results:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, inputs in text_inputs(tokenizer, longest):
        yield f"forward, {name}", model(**inputs)
    yield from use_tokenizer(tokenizer)
    if tokenizer.chat_template:
        yield from use_chat_template(tokenizer)

    batch = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    yield from use_named_class(folder, model, batch)
    yield from use_generation(model, batch)
    brief = {"max_new_tokens": FEW_TOKENS}
    yield "generate from nothing", generated(model, {}, **brief)
    yield "generate with no mask", generated(model, {"input_ids": batch.input_ids}, **brief)
    long_prompt = {"input_ids": random_ids(len(tokenizer), 1, longest - FEW_TOKENS)}
    yield "generate from a long prompt", generated(model, long_prompt, **brief)

    pipeline = transformers.pipeline("text-generation", str(folder))
    yield "pipeline", pipeline(PROMPTS[:3], batch_size=3, max_new_tokens=6)
    if tokenizer.chat_template:
        yield "pipeline, chat", pipeline(CHATS[0], **brief)
    takes_any_length = longest == LONG
    if takes_any_length:
        yield from use_very_long_text(model, len(tokenizer))


def use_translator(folder: Path, longest: int = LONG) -> Results:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    for name, inputs in text_inputs(tokenizer, longest):
        yield f"forward, {name}", model(**inputs, decoder_input_ids=inputs["input_ids"].flip(1))
    yield from use_tokenizer(tokenizer)

    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    targets = tokenizer(text_target=PROMPTS[::-1], padding=True, return_tensors="pt")
    labels = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
    yield "scoring given translations", model(**batch, labels=labels)
    yield from use_named_class(folder, model, {**batch, "decoder_input_ids": targets.input_ids})
    yield from use_generation(model, batch)
    yield "generate with no mask", generated(model, {"input_ids": batch.input_ids})


def use_text_classifier(folder: Path, longest: int = LONG) -> Results:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    for name, inputs in text_inputs(tokenizer, longest):
        yield f"forward, {name}", model(**inputs)
    yield from use_tokenizer(tokenizer)

    pairs = tokenizer(PROMPTS, PROMPTS[::-1], padding=True, return_tensors="pt")
    yield "forward, pairs", model(**pairs, output_hidden_states=True)
    yield from use_named_class(folder, model, pairs)
    yield from use_labels(model, pairs)

    pipeline = transformers.pipeline("text-classification", str(folder))
    yield "pipeline", pipeline([*PROMPTS, LONG_TEXT], top_k=None, truncation=True, batch_size=3)
    zero_shot = transformers.pipeline("zero-shot-classification", model, tokenizer=tokenizer)
    yield "zero-shot pipeline", zero_shot(PROMPTS[0], candidate_labels=["cats", "rain"])


def text_inputs(tokenizer, longest: int) -> Results:
    yield "short", tokenizer(PROMPTS[0], return_tensors="pt")
    yield "one token", {"input_ids": random_ids(len(tokenizer), 1, 1)}
    yield "long", {"input_ids": random_ids(len(tokenizer), 2, longest)}
    every_id = torch.arange(len(tokenizer))
    yield "every token", {"input_ids": torch.stack([every_id, every_id.flip(0)], dim=1)}
    for side in ("left", "right"):
        padded = tokenizer(PROMPTS[:4], padding=True, padding_side=side, return_tensors="pt")
        yield f"padded on the {side}", padded
