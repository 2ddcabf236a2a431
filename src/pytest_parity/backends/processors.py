"""How a processor of transformers' is set up, as a flat table of plain values."""

from __future__ import annotations

import json
import re
from typing import Any

from ..core.settings import flattened, is_switched_off
from .preprocessors import without_comments

# A processor hands these on from its tokenizer's files, which the tokenizer's own call does not.
_HANDED_ON = ("max_length", "pad_to_multiple_of", "stride", "truncation")
_CLASS_NAMES = re.compile(r"\w+_(type|class)|auto_map")


def processor_settings(processor: Any) -> dict[str, Any]:
    """Without those of the tokenizer and the processors that it holds."""
    stated = json.loads(processor.to_json_string())
    stated["chat_template"] = without_comments(getattr(processor, "chat_template", None))
    held = {name for name, part in vars(processor).items() if hasattr(part, "save_pretrained")}
    settings = {
        name: value for name, value in stated.items() if name not in held and _acts(name, stated)
    }
    if "tokenizer" in held:  # no run goes through such a processor, so its class must match
        settings["processor_class"] = type(processor).__name__
        settings.update(_handed_on(processor.tokenizer))
    return flattened(settings)


def _acts(name: str, stated: dict[str, Any]) -> bool:
    return not is_switched_off(name, stated) and not _CLASS_NAMES.fullmatch(name)


def _handed_on(tokenizer: Any) -> dict[str, Any]:
    stored = tokenizer.init_kwargs
    settings = {name: stored[name] for name in _HANDED_ON if stored.get(name)}
    return {**settings, "padding_side": tokenizer.padding_side}
