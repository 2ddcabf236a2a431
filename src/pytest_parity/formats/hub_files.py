"""The files of a model on the Hugging Face hub. A loader may use this, so it runs on Python 3.8.

The hub's errors depend on its version and its HTTP client, so any is caught.
"""

from __future__ import annotations

from pathlib import Path

from ..errors import UsageError, first_line


def hub_paths(name: str) -> list[str] | None:
    """None where the hub gives no list, as offline."""
    try:
        import huggingface_hub as hub
    except ImportError:
        raise UsageError(
            f"cannot read {name}: there is no such file, and a hub name needs huggingface_hub: "
            "pip install huggingface_hub"
        ) from None
    try:
        return list(hub.list_repo_files(name))
    except Exception:
        return None


def hub_file(name: str, path: str) -> Path:
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(name, path))
    except Exception as error:
        raise UsageError(
            f"cannot read {name}: {path} did not download: {first_line(error)}"
        ) from None


def cached_folder(
    name: str, why_not: str = "it is not in the cache, and the hub did not serve it"
) -> Path:
    """Those of its files that were fetched before."""
    import huggingface_hub as hub

    try:
        return Path(hub.snapshot_download(name, local_files_only=True))
    except Exception:
        raise UsageError(
            f"cannot read {name}: there is no such file, and as a hub name: {why_not}"
        ) from None
