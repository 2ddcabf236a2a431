"""From what a user names (a file, a folder, an index of shards, a hub name) to files."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from ...errors import UsageError
from .limits import Damaged, check_header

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
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".keras", ".h5", ".onnx")
_SHARD = re.compile(r"-\d+-of-\d+\.")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(source: str | os.PathLike[str]) -> Path:
    """The one file to open: a checkpoint, or the index of its shards."""
    text = os.fspath(source)
    prefix, _, rest = text.partition(":")
    if prefix in ("hf", "fairseq", "keras", "onnx") and rest and not os.path.exists(text):
        text = rest
    path = Path(os.path.expanduser(text))
    if os.path.isdir(path):
        return path / _choose(sorted(file.name for file in path.iterdir() if file.is_file()), text)
    if os.path.exists(path):
        return path
    like_hub = isinstance(source, str) and _HUB_NAME.fullmatch(text) and not path.parent.exists()
    if (prefix == "hf" or like_hub) and not text.endswith(_SUFFIXES):
        return _download(text)
    raise UsageError(f"cannot read {text}: there is no such file or folder")


def shards_of(index: Path) -> dict[str, list[str]]:
    """The names of the tensors that an index promises, by the file that holds them."""
    check_header(index.stat().st_size)
    listed = json.loads(index.read_text(encoding="utf-8-sig")).get("weight_map")
    if not isinstance(listed, dict):
        raise Damaged("it is JSON, but not an index of shards: it has no 'weight_map'")
    shards: dict[str, list[str]] = {}
    for name, shard in listed.items():
        if os.path.isabs(shard) or ".." in Path(shard).parts:
            raise Damaged(f"its shard {shard!r} lies outside its folder")
        shards.setdefault(shard, []).append(name)
    return shards


def _choose(names: list[str], where: str) -> str:
    for usual in _USUAL:
        if usual in names:
            return usual
    found = [name for name in names if name.endswith(".index.json")] or [
        name for name in names if name.endswith(_SUFFIXES) and name != "training_args.bin"
    ]
    if not found:
        raise UsageError(f"cannot read {where}: it holds no checkpoint ({', '.join(_SUFFIXES)})")
    if any(_SHARD.search(name) for name in found):
        raise UsageError(f"cannot read {where}: it holds shards, but their .index.json is missing")
    if len(found) > 1:
        raise UsageError(
            f"cannot read {where}: it holds several checkpoints ({', '.join(found[:6])}); name one"
        )
    return found[0]


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise UsageError(
            f"cannot read {name}: there is no such file, and a hub name needs huggingface_hub: "
            "pip install huggingface_hub"
        ) from None
    # Asking for the usual files in turn, without a listing, also works offline from the cache.
    cause = f"it has none of {', '.join(_USUAL[:6:2])}"
    try:
        for usual in _USUAL:
            try:
                path = Path(hf_hub_download(name, usual))
            except EntryNotFoundError as error:
                if isinstance(error, FileNotFoundError):
                    cause = "it is not in the cache, and the hub did not serve it"
                continue
            for shard in shards_of(path) if usual.endswith(".json") else ():
                hf_hub_download(name, shard)
            return path
    except Exception as error:  # the hub's errors depend on its version and its HTTP client
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    raise UsageError(f"cannot read {name}: there is no such file, and as a hub name: {cause}")
