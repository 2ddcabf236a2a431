"""Sorts the files of a model folder by their names, so that a hub's need not all be fetched."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .distributed import METADATA, SHARD
from .training import is_training_file

# In the order in which transformers, diffusers and Keras prefer them.
_LOADED = (".safetensors", ".bin")
_ANY_CONTENT = (".pt", ".pth", ".ckpt", ".npz", ".npy", ".keras", ".weights.h5")
READABLE = (*_LOADED, *_ANY_CONTENT, ".h5", ".hdf5", ".onnx", ".gguf")
_RUNTIMES = (".tflite", ".mlmodel", ".ot")
UNREADABLE = (".msgpack", ".ggml", ".pb", ".ort", ".engine", ".pte", ".nemo", *_RUNTIMES)
_SUFFIXES = (*READABLE, *UNREADABLE)
_NO_WEIGHTS = re.compile(
    r".*\.(json|jsonl|md|txt|ya?ml|toml|py|pyc|ipynb|jinja|log|html|xml|pdf|png|jpe?g|gif|webp|svg"
    r"|wav|flac|mp3|mp4|ogg|spm|tiktoken)|.*(tokenizer|spiece|sentencepiece|spm|bpe).*\.model.*"
    r"|events\.out\.tfevents\..*",
    re.IGNORECASE,
)
_INDEX = re.compile(r"(?P<file>.+?)(\.index(?P<variant>\.\w+)?|(?<=\.weights))\.json")
_SHARD = re.compile(r"-\d+-of-\d+\.|_\d{5}\.weights\.h5$")
_PRECISION = re.compile(
    r"[._-](fp(8|16|32)|bf16|u?int[48]|qu?int8\w*|q[48]\w*|bnb4|quantized|O[1-4])(?=\.|$)"
)
_FRAMEWORK = re.compile(r"(diffusion_)?(pytorch|tf|flax|rust|openvino)_(?=model)")
# Folders that hold the model beside them once more, for another runtime.
_EXPORTS = ("onnx", "openvino", "coreml", "original")
_EXPORTED = re.compile(r"(en|de)coder_(with_past_)?model(_merged)?")
_MAIN = "model"


@dataclass
class Listing:
    main: str | None = None
    """The checkpoint whose tensors keep their own names."""
    further: dict[str, str] = field(default_factory=dict)
    """The other files that may hold weights, each with the prefix for its tensors' names."""
    possible_copies: dict[str, str] = field(default_factory=dict)
    """Those of `further` that may be another file's weights in a second format, with that file."""
    shards: dict[str, list[str]] = field(default_factory=dict)
    """The files that a checkpoint needs beside it."""
    unlisted_shards: list[str] = field(default_factory=list)
    second_formats: list[str] = field(default_factory=list)
    training: list[str] = field(default_factory=list)
    no_weights: list[str] = field(default_factory=list)


class _Name(NamedTuple):
    """Sorts the file that a loader prefers first."""

    folder: str
    stem: str
    is_variant: bool
    rank: int
    path: str

    @property
    def suffix(self) -> str:
        return _SUFFIXES[self.rank]

    @property
    def prefix(self) -> str:
        return posixpath.join(self.folder, "" if self.stem == _MAIN else self.stem, "")


def sort_files(paths: Iterable[str], shards_of: Callable[[str], Iterable[str]]) -> Listing:
    """`paths` are relative, with slashes. `shards_of` gives what an index or a graph names."""
    listing = Listing()
    paths = sorted(path for path in paths if not _is_hidden(path))
    listing.shards = {path: _needed(path, paths, shards_of) for path in paths}
    claimed = {shard for shards in listing.shards.values() for shard in shards}
    alike: dict[tuple[str, str], list[_Name]] = defaultdict(list)
    unknown = []
    for path in (path for path in paths if path not in claimed):
        name = _parse(path)
        if is_training_file(path):
            listing.training.append(path)
        elif path.endswith(SHARD) or (name and _SHARD.search(posixpath.basename(path))):
            listing.unlisted_shards.append(path)
        elif name:
            alike[name.folder, name.stem].append(name)
        elif _NO_WEIGHTS.fullmatch(posixpath.basename(path)):
            listing.no_weights.append(path)
        else:
            unknown.append(path)
    _choose(listing, [sorted(names) for names in alike.values()], unknown)
    return listing


def _choose(listing: Listing, groups: list[list[_Name]], unknown: list[str]) -> None:
    firsts = [group[0] for group in groups]
    models = {name.folder for name in firsts if name.stem == _MAIN and name.suffix in _LOADED}
    chosen = []
    for first, *others in groups:
        if _in_export(first.path, models) or (first.folder in models and _is_export(first)):
            listing.second_formats += [name.path for name in (first, *others)]
            continue
        chosen.append(first)
        listing.further[first.path] = first.prefix
        for other in others:
            # No loader takes `model.pt` for `model.safetensors`, so only its values can tell.
            if other.suffix in _ANY_CONTENT and not other.is_variant:
                listing.further[other.path] = f"{other.path}/"
                listing.possible_copies[other.path] = first.path
            else:
                listing.second_formats.append(other.path)
    for path in unknown:
        if _in_export(path, models):
            listing.second_formats.append(path)
        else:
            listing.further[path] = f"{path}/"
    readable = [name for name in chosen if name.suffix in READABLE]
    top = [name for name in readable if not name.folder]
    for options in ([name for name in top if name.stem == _MAIN], top, readable):
        if len(options) == 1:
            listing.main = options[0].path
            del listing.further[listing.main]
            beside = (name.path for name in top if name.suffix != options[0].suffix)
            listing.possible_copies |= dict.fromkeys(beside, listing.main)
            return


def _is_hidden(path: str) -> bool:
    *folders, name = path.split("/")
    return any(part.startswith(".") for part in folders + [name] * (name != METADATA))


def _needed(path: str, paths: list[str], shards_of: Callable[[str], Iterable[str]]) -> list[str]:
    folder, name = posixpath.split(path)
    if name == METADATA:
        return [p for p in paths if p.endswith(SHARD) and posixpath.dirname(p) == folder]
    is_graph = name.endswith(".onnx")
    if not is_graph and not (name.endswith(".json") and _parse(path)):
        return []
    named = (posixpath.normpath(posixpath.join(folder, each)) for each in shards_of(path))
    usual = (p for p in paths if is_graph and p.startswith((f"{path}_data", f"{path}.data")))
    return sorted({*named, *usual})


def _parse(path: str) -> _Name | None:
    folder, name = posixpath.split(path)
    if name == METADATA:
        name = f"{_MAIN}.pt"
    elif index := _INDEX.fullmatch(name):
        # The variant may stand before the suffix, before `.index` or after it.
        parts = f"{index['file']}{index['variant'] or ''}".replace(".weights", ".weights.h5", 1)
        suffix = next((each for each in _SUFFIXES if f"{each}." in f"{parts}."), "")
        name = "".join(parts.rsplit(suffix, 1)) + suffix if suffix else f"{parts}.safetensors"
    suffix = next((each for each in _SUFFIXES if name.endswith(each)), "")
    if not suffix:
        return None
    stem, variants = _PRECISION.subn("", name.removesuffix(suffix))
    stem = _MAIN if stem == "consolidated" else _FRAMEWORK.sub("", stem)
    # A converter's file comes after the framework's own, whatever its suffix.
    second = bool(variants) or name.startswith(("openvino_", "consolidated."))
    return _Name(folder, stem, second, _SUFFIXES.index(suffix), path)


def _in_export(path: str, models: set[str]) -> bool:
    parts = path.split("/")[:-1]
    return any(part in _EXPORTS and "/".join(parts[:n]) in models for n, part in enumerate(parts))


def _is_export(name: _Name) -> bool:
    return name.suffix in _RUNTIMES or (
        name.suffix == ".onnx" and bool(_EXPORTED.fullmatch(name.stem))
    )
