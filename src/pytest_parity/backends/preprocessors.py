"""How tokenizers and processors of transformers' are set up, as flat tables of plain values."""

from __future__ import annotations

import json
import re
import zlib
from typing import Any, Iterator, Mapping

from ..core.settings import flattened

# A tokenizer's attributes that change what it returns, beside those that its texts are tried for.
_TOKENIZER = (
    "chat_template",
    "clean_up_tokenization_spaces",
    "extra_special_tokens",
    "model_input_names",
    "pad_token_type_id",
    "split_special_tokens",
)
# The flags that byte-level steps share, but that this step of a tokenizer never reads.
_UNREAD = re.compile(
    r"decoder\.(.*\.)?(add_prefix_space|trim_offsets|use_regex)|pre_tokenizer\.(.*\.)?trim_offsets"
    r"|post_processor\.(.*\.)?use_regex"
)
# With each switch of a processor off, these have no effect.
_SWITCHED = {
    "do_resize": ("size", "resample", "crop_pct"),
    "do_center_crop": ("crop_size",),
    "do_rescale": ("rescale_factor",),
    "do_normalize": ("image_mean", "image_std"),
    "do_pad": ("pad_size",),
}
_CLASS_NAMES = re.compile(r"\w+_(type|class)|auto_map")


def tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    """With the steps of its pipeline, if the `tokenizers` library runs it."""
    settings = {name: _plain(getattr(tokenizer, name, None)) for name in _TOKENIZER}
    try:
        stated = json.loads(tokenizer.backend_tokenizer.to_str())
    except Exception:  # it has none, or one with a step in Python
        return flattened(settings)
    for name in ("version", "padding", "truncation"):  # each call sets the last two
        stated.pop(name, None)
    stated["added_tokens"] = {each["content"]: each for each in stated.get("added_tokens", ())}
    if stated.get("normalizer") is None:
        for token in stated["added_tokens"].values():
            token.pop("normalized", None)
    model = stated.get("model", {})
    if "merges" in model:  # older releases write a pair as one string
        model["merges"] = [m if isinstance(m, str) else " ".join(m) for m in model["merges"]]
    for name in {"vocab", "merges"} & model.keys():
        model[name] = _summary(model[name])
    steps = {name: value for name, value in _flat(stated, "") if not _UNREAD.fullmatch(name)}
    return {**flattened(settings), **steps}


def processor_settings(processor: Any) -> dict[str, Any]:
    """Without those of the tokenizer and the processors that it holds."""
    stated = json.loads(processor.to_json_string())
    stated["chat_template"] = getattr(processor, "chat_template", None)
    held = {name for name, part in vars(processor).items() if hasattr(part, "save_pretrained")}
    off = {name for on, names in _SWITCHED.items() if stated.get(on) is False for name in names}
    return flattened(
        {
            name: value
            for name, value in stated.items()
            if name not in held | off and not _CLASS_NAMES.fullmatch(name)
        }
    )


def _flat(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Lists of steps are opened too, so that a difference names one field."""
    is_steps = isinstance(value, list) and any(isinstance(each, dict) for each in value)
    if isinstance(value, dict) or is_steps:
        for key, item in enumerate(value) if is_steps else value.items():
            yield from _flat(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _summary(table: Any) -> str:
    checksum = zlib.crc32(json.dumps(table, sort_keys=True).encode())
    return f"{len(table):,} with CRC {checksum:08x}"


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): str(item) for key, item in value.items()}
    return sorted(map(str, value)) if isinstance(value, (list, tuple)) else value
