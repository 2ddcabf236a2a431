"""What users do with a tokenizer."""

from __future__ import annotations

import itertools

from benchmarks.fields.oracle.effects import Results
from benchmarks.fields.oracle.samples import CHATS, LONG_TEXT, PROMPTS, TEXTS, random_ids


def use_tokenizer(tokenizer) -> Results:
    yield "vocabulary", tokenizer.get_vocab()
    yield "special tokens", tokenizer.special_tokens_map
    yield "special ids", sorted(tokenizer.all_special_ids)
    texts = TEXTS + _around_added_tokens(tokenizer)
    yield from _encoding(tokenizer, texts)
    yield from _batching(tokenizer)
    yield from _decoding(tokenizer, texts)
    yield "pieces side by side", tokenizer(_pieces_side_by_side(tokenizer))


def use_chat_template(tokenizer) -> Results:
    for chat, prompting in itertools.product(CHATS, (False, True)):
        options = {"add_generation_prompt": prompting}
        yield "chat as text", tokenizer.apply_chat_template(chat, tokenize=False, **options)
        yield "chat as ids", tokenizer.apply_chat_template(chat, **options)


def _encoding(tokenizer, texts: list[str]) -> Results:
    details = {"return_special_tokens_mask": True}
    if tokenizer.is_fast:
        details["return_offsets_mapping"] = True
    yield "encoding", tokenizer(texts)
    yield "encoding without special tokens", tokenizer(texts, add_special_tokens=False, **details)
    yield "encoding with offsets", tokenizer(texts, return_token_type_ids=True, **details)
    yield "pairs", tokenizer(PROMPTS, PROMPTS[::-1])
    yield "segments", tokenizer(PROMPTS, PROMPTS[::-1], return_token_type_ids=True, **details)
    words = tokenizer([prompt.split() for prompt in PROMPTS], is_split_into_words=True)
    yield "words given apart", words
    if tokenizer.is_fast:
        encoded = tokenizer(texts)
        yield "tokens", [encoded.tokens(row) for row in range(len(texts))]
        yield "word ids", [encoded.word_ids(row) for row in range(len(texts))]


def _batching(tokenizer) -> Results:
    texts = [*PROMPTS[:3], LONG_TEXT]
    yield "padding", tokenizer(texts, padding=True)
    yield "padding later", tokenizer.pad(tokenizer(texts))
    yield "truncation", tokenizer(texts, truncation=True)
    yield "truncated pairs", tokenizer(texts, texts[::-1], truncation=True, max_length=12)
    yield "padding to a length", tokenizer(texts, padding="max_length", max_length=20)


def _decoding(tokenizer, texts: list[str]) -> Results:
    every_id = [[token_id] for token_id in range(len(tokenizer))]
    any_order = random_ids(len(tokenizer), rows=8, length=24).tolist()
    rows = tokenizer(texts)["input_ids"] + any_order + every_id
    yield "decoding", [tokenizer.decode(row) for row in rows]
    bare = [tokenizer.decode(row, skip_special_tokens=True) for row in rows]
    yield "decoding without special tokens", bare


def _around_added_tokens(tokenizer) -> list[str]:
    """Whether a token takes the spaces beside it, stands inside a word, or is normalised."""
    texts = []
    for token in sorted(tokenizer.get_added_vocab()):
        texts.append(f"{token}the  {token}  cat{token}sat {token.swapcase()} {token}\u0338")
    return texts


def _pieces_side_by_side(tokenizer) -> list[str]:
    """The order of two merges shows only in a word for which they compete."""
    spellings = {tokenizer.decode([token_id]).strip("# ") for token_id in range(len(tokenizer))}
    pieces = sorted(piece for piece in spellings if piece.isalpha() and len(piece) > 1)
    letters = sorted(set("".join(pieces)))
    words = [left + right for left, right in itertools.product(letters + pieces, repeat=2)]
    # A space before a word is merged into it, and a line break is not.
    return [separator.join(pieces + words) for separator in (" ", "\n")]
