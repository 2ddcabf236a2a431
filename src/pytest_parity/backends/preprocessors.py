"""How a tokenizer of transformers' is set up, as a flat table of plain values."""

from __future__ import annotations

import json
import re
import zlib
from typing import Any, Iterator, Mapping

import numpy as np

from ..core.settings import flattened

# A tokenizer's attributes that change what it returns, beside those that its texts are tried for.
_TOKENIZER = (
    "extra_special_tokens",
    "model_input_names",
    "pad_token_type_id",
    "special_tokens_map",
    "split_special_tokens",
)
# The fields that a step of a tokenizer stores, but never reads.
_UNREAD = re.compile(
    r"decoder\.(.*\.)?(add_prefix_space|trim_offsets|use_regex)|pre_tokenizer\.(.*\.)?trim_offsets"
    r"|post_processor\.(.*\.)?use_regex|post_processor\.(.*\.)?special_tokens\..*\.id"
)
_CODING = re.compile(r"_?(batch_)?(en|de)code.*|_?tokenize|__call__|convert_tokens_to_string")
_FOR_UNKNOWN_TEXT = ("unk_token", "fuse_unk", "byte_fallback")


def tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    """With the steps of its pipeline, if the `tokenizers` library runs it."""
    settings = {name: _plain(getattr(tokenizer, name, None)) for name in _TOKENIZER}
    settings["chat_template"] = without_comments(getattr(tokenizer, "chat_template", None))
    settings["clean_up_tokenization_spaces"] = _cleans_up(tokenizer)
    settings["tokenizer_class"] = _class_with_own_code(tokenizer)
    try:
        pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
    except Exception:  # it has none, or one with a step in Python
        return flattened({**settings, **_added_in_python(tokenizer)})
    return {**flattened(settings), **_pipeline_settings(pipeline)}


def _added_in_python(tokenizer: Any) -> dict[str, Any]:
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return {
        "added_tokens": {str(number): token.__getstate__() for number, token in added.items()},
        # It still looks for a token whose number another has since taken.
        "tokens_looked_for": sorted(getattr(tokenizer, "_added_tokens_encoder", ())),
    }


def _pipeline_settings(pipeline: dict[str, Any]) -> dict[str, Any]:
    """Of the content of a tokenizer.json, without the fields that change nothing."""
    for name in ("version", "padding", "truncation"):  # each call sets the last two
        pipeline.pop(name, None)
    added = {token["content"]: token for token in pipeline.get("added_tokens", ())}
    if pipeline.get("normalizer") is None:
        for token in added.values():
            token.pop("normalized", None)
    pipeline["added_tokens"] = added
    _shorten_model(pipeline)
    return {name: value for name, value in flat_steps(pipeline, "") if not _UNREAD.fullmatch(name)}


def _shorten_model(pipeline: dict[str, Any]) -> None:
    """Its unneeded fields go, and each long table gives way to a checksum."""
    model = pipeline.get("model", {})
    if model.get("type") == "BPE":
        for name in _unneeded(pipeline):
            model.pop(name, None)
    if "merges" in model:  # older releases write a pair as one string
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
        model["merges"] = _summary(merges)
    if model.get("type") == "Unigram":
        # sentencepiece's scores are float32. Each saving as JSON may move a later digit.
        model["vocab"] = [(piece, float(np.float32(score))) for piece, score in model["vocab"]]
    if "vocab" in model:
        model["vocab"] = _summary(model["vocab"])


def without_comments(template: Any) -> Any:
    """Jinja's own lexer finds them, and takes away the spaces that they ask to strip."""
    if not isinstance(template, str):
        return _plain(template)
    try:
        import jinja2

        tokens = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).lex(template)
        return "".join(text for _, kind, text in tokens if not kind.startswith("comment"))
    except Exception:  # it is then compared as it stands
        return template


def _cleans_up(tokenizer: Any) -> bool:
    """Whether its flag acts, since some releases pass over it for some kinds of vocabulary."""
    if not getattr(tokenizer, "clean_up_tokenization_spaces", False):
        return False
    ids = tokenizer.encode("a , b . c ? d ! it 's")
    return bool(tokenizer.decode(ids) != tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _class_with_own_code(tokenizer: Any) -> str | None:
    """Most classes only set the steps up, and those are compared. Some also encode or decode."""
    for kind in type(tokenizer).__mro__:
        is_base = kind.__module__.startswith("transformers.tokenization_")
        if not is_base and any(map(_CODING.fullmatch, vars(kind))):
            return re.sub("Fast$", "", kind.__name__)
    return None


def _unneeded(stated: dict[str, Any]) -> tuple[str, ...]:
    """The fields for unknown text, where a vocabulary can spell every byte."""
    from tokenizers.pre_tokenizers import ByteLevel

    model = stated["model"]
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return ()
    steps = flat_steps(stated.get("pre_tokenizer"), "")
    is_byte_level = any(value == "ByteLevel" for _, value in steps)
    if is_byte_level and all(piece in model["vocab"] for piece in ByteLevel.alphabet()):
        return _FOR_UNKNOWN_TEXT
    if model.get("byte_fallback") and all(f"<0x{n:02X}>" in model["vocab"] for n in range(256)):
        return "unk_token", "fuse_unk"
    return ()


def flat_steps(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Lists of steps are opened too, so that a difference names one field."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield path, value
        return
    for key, item in value.items():
        yield from flat_steps(item, f"{path}.{key}" if path else str(key))


def _summary(table: Any) -> str:
    checksum = zlib.crc32(json.dumps(table, sort_keys=True).encode())
    return f"{len(table):,} with CRC {checksum:08x}"


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): str(item) for key, item in value.items()}
    return sorted(map(str, value)) if isinstance(value, (list, tuple)) else value
