"""A model on the Hugging Face hub, as a folder whose files are fetched when they are needed."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ..errors import first_line
from .files import shards_of
from .folders import Folder, local_folder
from .hub_files import cached_folder, hub_file, hub_paths

# In the order in which transformers, diffusers and Keras prefer them.
_USUAL = [
    f"{name}{index}"
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
        "tf_model.h5",
        "model.weights.h5",
    )
    for index in ("", ".index.json")
]


def hub_folder(name: str) -> Folder:
    paths = hub_paths(name)
    if paths is None:
        return replace(local_folder(_cached(name), name), is_listed=False)
    return Folder(name, paths, cache(partial(hub_file, name)), on_disk=False)


def _cached(name: str) -> Path:
    """Offline, and on some mirrors, files can be had by name though there is no list."""
    try:
        folder = _fetch_usual(name)
    except Exception as error:
        return cached_folder(name, first_line(error))
    return folder or cached_folder(name)


def _fetch_usual(name: str) -> Path | None:
    """Fetches the first checkpoint of a usual name, with its shards, and gives its folder."""
    import huggingface_hub as hub

    for usual in _USUAL:
        try:
            path = Path(hub.hf_hub_download(name, usual))
        except Exception as error:
            if type(error).__name__.endswith("EntryNotFoundError"):  # its module has changed
                continue
            raise
        if usual.endswith(".json"):
            for shard in shards_of(path):
                hub.hf_hub_download(name, shard)
        return path.parent
    return None
