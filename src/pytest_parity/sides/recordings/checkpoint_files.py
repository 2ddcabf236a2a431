"""Finds the files behind a path: in a folder, after a prefix, or named by an index or a graph."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...formats.onnx import external_data
from ..specs import Spec
from .keys import portable

# An option may name a folder of data, or merely start like the name of a script.
NO_WEIGHTS = re.compile(
    r".*\.(py|sh|ipynb|toml|ini|cfg|ya?ml|jsonl?|html|xml|[ct]sv|parquet|arrow|wav|flac|mp[34]|ogg"
    r"|opus|jpeg|gif|webp|bmp|tiff?)|.*tfevents.*",
    re.IGNORECASE,
)
WEIGHTS = r"\.(safetensors|bin|pth?|ckpt|np[yz]|pkl|h5|hdf5|keras|onnx|msgpack|gguf|distcp|params)"
TENSORFLOW_SHARD = r"\.data-\d+-of-\d+"
# An index or a configuration is far smaller. A vocabulary or a data set may not be.
MAX_INDEX_BYTES = 32 << 20
# The files that may name other files: by their endings, and by their whole names.
INDEXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt")
POINTERS = ("checkpoint", "latest")
# An index may be in any format, so it is not parsed. Each string or word in it may be a name.
QUOTED = r'"([^"\\\n\0]+)"'
BARE_WORD = r"[^\s\"'=:,\[\]{}\0]+"


class CheckpointFile(NamedTuple):
    """A file behind some path. Its label in a manifest is that path's, followed by `label_end`."""

    label_end: str  # such as "/config.json", or " (its data in model.onnx.data)"
    path: Path


def files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[CheckpointFile]:
    """At any depth. `above` are the folders that led here."""
    resolved = folder.resolve()
    if resolved in above:  # a link back up
        return
    for path in _listdir(folder):
        if path.name.startswith((".", "__parity__")):
            continue
        if os.path.isfile(path):
            yield CheckpointFile(f"/{path.name}", path)
        elif os.path.isdir(path):
            for file in files_in(path, (*above, resolved)):
                yield CheckpointFile(f"/{path.name}{file.label_end}", file.path)


def _listdir(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:  # an option need not be a path at all
        return []


def files_matching(path: Path, root: Path) -> Iterator[CheckpointFile]:
    """The files that a glob stands for, or a prefix such as TensorFlow's `ckpt-1`."""
    pattern = portable(str(path), root)
    if "*" in pattern and re.search(r"\w", pattern):
        return _files_of_glob(pattern, root)
    return _files_of_prefix(path)


def _files_of_glob(pattern: str, root: Path) -> Iterator[CheckpointFile]:
    for match in glob.iglob(pattern, root_dir=root):
        path = root / match
        if os.path.isfile(path) and not is_data(path.name):
            yield CheckpointFile(f" ({portable(str(path), root)})", path)


def _files_of_prefix(prefix: Path) -> Iterator[CheckpointFile]:
    for sibling in _listdir(prefix.parent):
        rest = sibling.name.removeprefix(prefix.name)
        if rest == sibling.name or is_data(rest):
            continue
        is_step = _is_step(prefix.name, rest)
        if os.path.isfile(sibling):
            if is_step or _is_part(rest):
                yield CheckpointFile(rest, sibling)
        elif is_step and os.path.isdir(sibling):
            for file in files_in(sibling):
                yield CheckpointFile(rest + file.label_end, file.path)


def _is_step(prefix: str, rest: str) -> bool:
    """Whether `rest` numbers a step of training, as "-5" does after "run"."""
    if prefix[-1].isdigit():  # ckpt-10 is no step of ckpt-1
        return bool(re.match(r"[-_]\d", rest))
    return bool(re.match(r"[-_]?\d", rest))


def _is_part(rest: str) -> bool:
    """As ".index" is after "ckpt-1", and "_utils" is not after "train"."""
    return rest.startswith(".") or bool(re.match(rf"[-_].*{WEIGHTS}$", rest))


def files_behind(path: Path, root: Path) -> Iterator[CheckpointFile]:
    """The other files that loading this one reads."""
    if path.suffix in INDEXES or path.name in POINTERS:
        yield from _files_of_index(path, root)
        return
    for name in _names_of_parts(path, root):
        leaves_the_folder = os.path.isabs(name) or ".." in Path(name).parts
        if leaves_the_folder or name == path.name:
            continue
        if os.path.isfile(path.parent / name):
            yield CheckpointFile(f" (its data in {name})", path.parent / name)


def _names_of_parts(path: Path, root: Path) -> set[str]:
    """The files that this one's format keeps beside it."""
    if path.suffix == ".onnx":
        return external_data(path)
    if path.suffix == ".xml":  # OpenVINO
        return {f"{path.stem}.bin"}
    if path.suffix in (".index", ".meta"):  # TensorFlow
        return {path.stem + file.label_end for file in files_matching(path.with_suffix(""), root)}
    if path.name == ".metadata" or path.suffix == ".distcp":  # torch's distributed checkpoints
        return {sibling.name for sibling in _listdir(path.parent) if sibling.suffix == ".distcp"}
    return set()


def _files_of_index(index: Path, root: Path) -> Iterator[CheckpointFile]:
    """The weights that an index of shards, a configuration or a pointer names."""
    if index.stat().st_size > MAX_INDEX_BYTES:
        return
    text = index.read_text(encoding="utf-8-sig", errors="replace")
    names = {*re.findall(QUOTED, text), *re.findall(BARE_WORD, text)}
    # A pointer such as TensorFlow's `checkpoint` names a prefix or a folder, which has no ending.
    if index.name not in POINTERS:
        names = {name for name in names if is_weights(name)}
    for name in names | _shards_in(text):
        for file in _files_named(name, index, root):
            label_end = f" (its data in {portable(name, root)}{file.label_end})"
            yield CheckpointFile(label_end, file.path)


def _shards_in(text: str) -> set[str]:
    """The values of a `weight_map`, which are files of weights whatever they are called."""
    weight_map = re.search(r'"weight_map"\s*:\s*\{([^}]*)', text)
    if weight_map is None:
        return set()
    # A key is followed by a colon. A value is followed by a comma, or by the end of its list.
    return set(re.findall(rf"{QUOTED}\s*[,\]]", f"{weight_map[1]},"))


def _files_named(name: str, index: Path, root: Path) -> list[CheckpointFile]:
    """A name is looked for beside the index, and then in the rootdir."""
    may_name_several = index.name in POINTERS and not is_only_dots(name)
    for folder in (index.parent, root):
        path = folder / os.path.expanduser(name)
        if os.path.isfile(path):
            return [CheckpointFile("", path)]
        if may_name_several:
            files = list(files_of_folder_or_prefix(path, root))
            if files:
                return files
    return []


def files_of_folder_or_prefix(path: Path, root: Path) -> Iterator[CheckpointFile]:
    return files_in(path) if os.path.isdir(path) else files_matching(path, root)


def hub_snapshot(spec: Spec) -> Path | None:
    """The hub's cached copy. Nothing is downloaded."""
    where = {key: spec.options[key] for key in ("revision", "cache_dir") if key in spec.options}
    try:
        from huggingface_hub import try_to_load_from_cache

        name = Path(spec.options.get("subfolder") or "", "config.json").as_posix()
        config = try_to_load_from_cache(spec.target, name, **where)
    except (ImportError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def is_only_dots(text: str) -> bool:
    """A text such as "." or "/" would stand for the whole project, or the whole disk."""
    return not text.strip("./")


def is_data(name: str) -> bool:
    return bool(NO_WEIGHTS.fullmatch(name))


def is_weights(name: str) -> bool:
    """`name` may be a label, which can end in a bracket."""
    return bool(re.search(rf"({WEIGHTS}|{TENSORFLOW_SHARD})\)?$", name))
