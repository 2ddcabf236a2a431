"""Sorts the files of a model folder by their names, so that a hub's need not all be fetched."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from .distributed import METADATA, SHARD
from .gguf_header import later_shards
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
class SortedFiles:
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


class _WeightsFile(NamedTuple):
    """What its name says. Of two with one folder and stem, a loader prefers the lesser."""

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


def sort_files(paths: Iterable[str], shards_of: Callable[[str], Iterable[str]]) -> SortedFiles:
    """`paths` are relative, with slashes. `shards_of` gives what an index or a graph names."""
    listing = SortedFiles()
    paths = sorted(path for path in paths if not _is_hidden(path))
    listing.shards = {path: _needed(path, paths, shards_of) for path in paths}
    claimed = set(chain.from_iterable(listing.shards.values()))
    weights, unknown = _sort_by_name(listing, [path for path in paths if path not in claimed])

    groups = _formats_of_one_model(weights)
    model_folders = {group[0].folder for group in groups if _is_loaded_model(group[0])}
    preferred = _add_groups(listing, groups, model_folders)
    for path in unknown:
        if _in_export(path, model_folders):
            listing.second_formats.append(path)
        else:
            listing.further[path] = f"{path}/"
    _choose_main(listing, preferred)
    return listing


def _sort_by_name(listing: SortedFiles, paths: list[str]) -> tuple[list[_WeightsFile], list[str]]:
    """Files those that are not to be read. Returns the files of weights, and the unknown ones."""
    weights, unknown = [], []
    for path in paths:
        file, name = _parse(path), posixpath.basename(path)
        if is_training_file(path):
            listing.training.append(path)
        elif path.endswith(SHARD) or (file and _SHARD.search(name) and not listing.shards[path]):
            listing.unlisted_shards.append(path)
        elif file:
            weights.append(file)
        elif _NO_WEIGHTS.fullmatch(name):
            listing.no_weights.append(path)
        else:
            unknown.append(path)
    return weights, unknown


def _formats_of_one_model(files: list[_WeightsFile]) -> list[list[_WeightsFile]]:
    """The groups of one folder and stem, each with the file that a loader prefers first."""
    groups: dict[tuple[str, str], list[_WeightsFile]] = defaultdict(list)
    for file in files:
        groups[file.folder, file.stem].append(file)
    return [sorted(group) for group in groups.values()]


def _is_loaded_model(file: _WeightsFile) -> bool:
    return file.stem == _MAIN and file.suffix in _LOADED


def _add_groups(
    listing: SortedFiles, groups: list[list[_WeightsFile]], model_folders: set[str]
) -> list[_WeightsFile]:
    """Returns the first file of each group that is to be read."""
    preferred = []
    for first, *others in groups:
        if _is_export(first, model_folders):
            listing.second_formats += [file.path for file in (first, *others)]
            continue
        preferred.append(first)
        listing.further[first.path] = first.prefix
        for other in others:
            # No loader takes `model.pt` for `model.safetensors`, so only its values can tell.
            if other.suffix in _ANY_CONTENT and not other.is_variant:
                listing.further[other.path] = f"{other.path}/"
                listing.possible_copies[other.path] = first.path
            else:
                listing.second_formats.append(other.path)
    return preferred


def _choose_main(listing: SortedFiles, files: list[_WeightsFile]) -> None:
    readable = [file for file in files if file.suffix in READABLE]
    main = _main_file(readable)
    if main is None:
        return
    listing.main = main.path
    del listing.further[main.path]
    for file in readable:
        if not file.folder and file.suffix != main.suffix:
            listing.possible_copies[file.path] = main.path


def _main_file(files: list[_WeightsFile]) -> _WeightsFile | None:
    """The one named `model` at the top, or else the only one at the top, or the only one."""
    at_the_top = [file for file in files if not file.folder]
    named_model = [file for file in at_the_top if file.stem == _MAIN]
    for options in (named_model, at_the_top, files):
        if len(options) == 1:
            return options[0]
    return None


def _is_hidden(path: str) -> bool:
    *folders, name = path.split("/")
    if name.startswith(".") and name != METADATA:
        return True
    return any(folder.startswith(".") for folder in folders)


def _needed(path: str, paths: list[str], shards_of: Callable[[str], Iterable[str]]) -> list[str]:
    """The shards of an index or of a distributed checkpoint, or the data files of a graph."""
    folder, name = posixpath.split(path)
    if name == METADATA:
        shards = (other for other in paths if other.endswith(SHARD))
        return [shard for shard in shards if posixpath.dirname(shard) == folder]
    if name.endswith(".gguf"):
        return later_shards(path, paths)
    if name.endswith(".onnx"):
        # A graph on a hub is not fetched to ask it, so its data is also known by its usual names.
        usual = [other for other in paths if other.startswith((f"{path}_data", f"{path}.data"))]
        return sorted({*_within(folder, shards_of(path)), *usual})
    if name.endswith(".json") and _parse(path):
        return sorted(_within(folder, shards_of(path)))
    return []


def _within(folder: str, names: Iterable[str]) -> set[str]:
    return {posixpath.normpath(posixpath.join(folder, name)) for name in names}


def _parse(path: str) -> _WeightsFile | None:
    folder, name = posixpath.split(path)
    if name == METADATA:
        name = f"{_MAIN}.pt"
    elif index := _INDEX.fullmatch(name):
        name = _as_one_file(index)
    suffix = next(filter(name.endswith, _SUFFIXES), None)
    if suffix is None:
        return None
    stem, precisions = _PRECISION.subn("", name.removesuffix(suffix))
    stem = _MAIN if stem == "consolidated" else _FRAMEWORK.sub("", stem)
    # A converter's file comes after the framework's own, whatever its suffix.
    is_variant = precisions > 0 or name.startswith(("openvino_", "consolidated."))
    return _WeightsFile(folder, stem, is_variant, _SUFFIXES.index(suffix), path)


def _as_one_file(index: re.Match[str]) -> str:
    """What the checkpoint of this index would be called, if it had no shards."""
    name = index["file"] + (index["variant"] or "")
    name = name.replace(".weights", ".weights.h5", 1)
    # The variant may stand before the suffix, before `.index` or after it.
    for suffix in _SUFFIXES:
        if f"{suffix}." in f"{name}.":
            before, _, after = name.rpartition(suffix)
            return before + after + suffix
    return f"{name}.safetensors"


def _in_export(path: str, model_folders: set[str]) -> bool:
    """Whether it lies in a folder such as `onnx/`, beside a model that a library loads."""
    parts = path.split("/")[:-1]
    for depth, part in enumerate(parts):
        if part in _EXPORTS and "/".join(parts[:depth]) in model_folders:
            return True
    return False


def _is_export(file: _WeightsFile, model_folders: set[str]) -> bool:
    """Whether it holds such a model once more, for another runtime."""
    if _in_export(file.path, model_folders):
        return True
    if file.folder not in model_folders:
        return False
    if file.suffix == ".onnx":
        return bool(_EXPORTED.fullmatch(file.stem))
    return file.suffix in _RUNTIMES
