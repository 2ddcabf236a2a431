"""Finds the files behind a path: in a folder, after a prefix, or named by an index or a graph.

Each comes with what its label adds to that of the path.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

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
# An index or a configuration is far smaller. A vocabulary or a data set may not be.
MAX_INDEX_BYTES = 32 << 20
INDEXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt")


def files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, Path]]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    for path in _listdir(folder):
        if path.name.startswith((".", "__parity__")):
            continue
        if os.path.isfile(path):
            yield f"/{path.name}", path
        elif os.path.isdir(path):
            below = files_in(path, (*above, real))
            yield from ((f"/{path.name}{inner}", file) for inner, file in below)


def _listdir(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:  # an option need not be a path at all
        return []


def files_matching(path: Path, root: Path) -> Iterator[tuple[str, Path]]:
    """The files that a prefix stands for, as TensorFlow's `ckpt-1` does, or a glob."""
    text = portable(str(path), root)
    if "*" in text and re.search(r"\w", text):
        for match in map(root.joinpath, glob.iglob(text, root_dir=root)):
            if os.path.isfile(match) and not is_data(match.name):
                yield f" ({portable(str(match), root)})", match
        return
    for sibling in _listdir(path.parent):
        rest = sibling.name.removeprefix(path.name)
        if rest == sibling.name or is_data(rest):
            continue
        # Not ckpt-10 for ckpt-1, nor train_utils for train.
        is_step = re.match(r"[-_]\d" if path.name[-1].isdigit() else r"[-_]?\d", rest)
        if os.path.isfile(sibling) and (is_step or re.match(rf"\.|[-_].*{WEIGHTS}$", rest)):
            yield rest, sibling
        elif is_step and os.path.isdir(sibling):
            yield from ((rest + inner, file) for inner, file in files_in(sibling))


def files_behind(path: Path, root: Path) -> Iterator[tuple[str, Path]]:
    """The other files that loading this one reads."""
    names: set[str] = set()
    if path.suffix == ".onnx":
        names = external_data(path)
    elif path.suffix == ".xml":  # OpenVINO
        names = {f"{path.stem}.bin"}
    elif path.suffix in (".index", ".meta"):  # TensorFlow
        names = {path.stem + rest for rest, _ in files_matching(path.with_suffix(""), root)}
    elif path.name == ".metadata" or path.suffix == ".distcp":
        names = {each.name for each in _listdir(path.parent) if each.suffix == ".distcp"}
    elif path.suffix in INDEXES or path.name in ("checkpoint", "latest"):
        yield from _indexed(path, root)
    inside = (name for name in names if not os.path.isabs(name) and ".." not in Path(name).parts)
    for name in inside:
        if os.path.isfile(path.parent / name) and name != path.name:
            yield f" (its data in {name})", path.parent / name


def _indexed(index: Path, root: Path) -> Iterator[tuple[str, Path]]:
    """The weights that an index of shards, a configuration or a `latest` file names."""
    if index.stat().st_size > MAX_INDEX_BYTES:
        return
    text = index.read_text(encoding="utf-8-sig", errors="replace")
    names = {*re.findall(r'"([^"\\\n\0]+)"', text), *re.findall(r"[^\s\"'=:,\[\]{}\0]+", text)}
    shards = re.search(r'"weight_map"\s*:\s*\{([^}]*)', text)
    listed = {*re.findall(r'"([^"\\\n\0]+)"\s*[,\]]', f"{shards[1]},")} if shards else set()
    # A pointer such as TensorFlow's `checkpoint` names a prefix or a folder, and nothing else.
    for name in listed | {name for name in names if is_weights(name) or not index.suffix}:
        for path in (folder / os.path.expanduser(name) for folder in (index.parent, root)):
            if os.path.isfile(path):
                found = [("", path)]
            elif index.suffix or not name.strip("./"):
                continue
            else:
                found = list(files_in(path) if os.path.isdir(path) else files_matching(path, root))
            yield from ((f" (its data in {portable(name, root)}{r})", file) for r, file in found)
            if found:
                break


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


def is_data(name: str) -> bool:
    return bool(NO_WEIGHTS.fullmatch(name))


def is_weights(name: str) -> bool:
    return bool(re.search(rf"({WEIGHTS}|\.data-\d+-of-\d+)\)?$", name))
