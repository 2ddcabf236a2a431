"""A model on the Hugging Face hub, as a folder whose files are fetched when they are needed."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from pathlib import Path

from ..errors import UsageError
from .files import shards_of
from .folders import Folder, local_folder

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
    try:
        import huggingface_hub as hub
    except ImportError:
        raise UsageError(
            f"cannot read {name}: there is no such file, and a hub name needs huggingface_hub: "
            "pip install huggingface_hub"
        ) from None
    # The hub's errors depend on its version and its HTTP client, so any is caught.
    try:
        paths = hub.list_repo_files(name)
    except Exception:
        return replace(local_folder(_cached(name), name), is_listed=False)

    @cache
    def fetch(path: str) -> Path:
        try:
            return Path(hub.hf_hub_download(name, path))
        except Exception as error:
            raise UsageError(
                f"cannot read {name}: {path} did not download: {_cause(error)}"
            ) from None

    return Folder(name, paths, fetch, on_disk=False)


def _cached(name: str) -> Path:
    """Offline, and on some mirrors, files can be had by name though there is no list."""
    import huggingface_hub as hub

    try:
        if folder := _fetch_usual(name):
            return folder
        cause = "it is not in the cache, and the hub did not serve it"
    except Exception as error:
        cause = _cause(error)
    try:
        return Path(hub.snapshot_download(name, local_files_only=True))
    except Exception:
        raise UsageError(
            f"cannot read {name}: there is no such file, and as a hub name: {cause}"
        ) from None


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


def _cause(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
