"""Claims a folder that mlx-lm has quantised, whose packed weights transformers cannot read."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from ...formats.folders import Folder
from ...formats.json_values import read_json

CONFIG = "config.json"


def claim(folder: Folder) -> str | None:
    config = _config_of(folder)
    if not isinstance(config, dict):
        return None
    settings = config.get("quantization")
    if not (isinstance(settings, dict) and {"bits", "group_size"} <= settings.keys()):
        return None
    # GPTQ, AWQ, bitsandbytes and transformers' other quantisers name their method. mlx-lm does not.
    for_transformers = config.get("quantization_config")
    if isinstance(for_transformers, dict) and "quant_method" in for_transformers:
        return None
    return folder.label


def _config_of(folder: Folder) -> Any:
    with suppress(Exception):  # whichever loader gets the folder will say what is wrong with it
        if CONFIG in folder.paths:
            file = folder.fetch(CONFIG)
        elif not folder.is_listed:
            from huggingface_hub import hf_hub_download

            file = Path(hf_hub_download(folder.label, CONFIG))
        else:
            return None
        return read_json(file.read_bytes()) if file.is_file() else None
    return None
