"""Claims a folder that holds one model in shards, as a large file is published."""

from __future__ import annotations

import os

from ...formats.folders import Folder
from ...formats.gguf_header import unnumbered


def claim(folder: Folder) -> str | None:
    """Its first shard. The loader finds the others, and says which is missing."""
    names = [path for path in folder.paths if "/" not in path]
    has_own_weights = any(name.endswith((".safetensors", ".bin")) for name in names)
    if not folder.on_disk or (has_own_weights and "config.json" in names):
        return None
    files = sorted(name for name in names if name.lower().endswith(".gguf"))
    is_one_model = len(files) > 1 and len(set(map(unnumbered, files))) == 1
    return os.path.join(folder.label, files[0]) if is_one_model else None
