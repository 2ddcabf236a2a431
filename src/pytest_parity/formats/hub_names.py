"""Tells a name on the Hugging Face hub from a path that is mistyped."""

from __future__ import annotations

import os
import re
from pathlib import Path

from .listing import READABLE

# "gpt2", or "facebook/wav2vec2-base".
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_hub_name(text: str, path: Path) -> bool:
    """`path` is where `text` would lie if it were a path."""
    if not HUB_NAME.fullmatch(text) or os.path.exists(path):
        return False
    is_like_a_file = path.name.endswith((*READABLE, ".json"))
    is_in_a_folder = "/" in text and path.parent.is_dir()
    return not (is_like_a_file or is_in_a_folder)
