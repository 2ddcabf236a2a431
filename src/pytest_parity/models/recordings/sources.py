"""Digests of the files that a reference is made from, for those that are at hand."""

from __future__ import annotations

import ast
import fnmatch
import glob
import itertools
import mmap
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from ...numerics.trees import leaves
from ..specs import Spec
from .keys import MAX_PATH, digest, file_digest, names_in, outline, portable

# What a checkout holds in place of a large file that was not fetched.
LFS_POINTER = b"version https://git-lfs"
# In a model's folder, these hold no part of the model.
PROSE = (".md", ".txt", ".pyc", ".png", ".jpg")
# An option may name a folder of data, which is no checkpoint.
MAX_FILES = 1000
# In the order in which transformers prefers them.
HF_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
# In protobuf, an entry of a tensor's external data with this key, up to its value's length.
ONNX_LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x01-\x7f])")


def checkpoint_files(spec: Spec, root: Path) -> dict[str, Path]:
    """What the spec and its options name, by a label that is the same in every checkout."""
    # The hub's cache holds other models too.
    options = leaves({k: v for k, v in spec.options.items() if k != "cache_dir"}).values()
    named = [os.fspath(each) for each in options if isinstance(each, (str, os.PathLike))]
    found: dict[str, Path] = {}
    for text in named + [spec.target] * (spec.scheme != "py"):
        if not text.strip("./") or len(text) > MAX_PATH:
            continue
        path = root / os.path.expanduser(text)
        if text == spec.target and spec.scheme == "hf" and not os.path.isdir(path):
            path = _snapshot(spec) or path
        label = portable(text, root)
        found |= {label + inner: file for inner, file in _files(path) if not is_pointer(file)}
    return found


def _files(path: Path) -> Iterator[tuple[str, Path]]:
    if os.path.isfile(path):
        yield "", path
        for name in _external_data(path) if path.suffix == ".onnx" else ():
            yield f" (its data in {name})", path.parent / name
    elif os.path.isdir(path):
        every = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        inside = sorted(itertools.islice(every, MAX_FILES + 1))
        for file in inside if len(inside) <= MAX_FILES else ():
            hidden = any(part.startswith((".", "__parity__")) for part in file.parts)
            if not hidden and file.suffix not in PROSE:
                yield f"/{file.as_posix()}", path / file


def _external_data(graph: Path) -> list[str]:
    """The files beside an ONNX graph that hold its weights, found without onnx itself."""
    if not graph.stat().st_size:
        return []
    names = set()
    with open(graph, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for start, size in [(match.end(), match[1]) for match in ONNX_LOCATION.finditer(data)]:
            length = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(size))
            names.add(os.fsdecode(data[start : start + length]))
    inside = (name for name in names if not os.path.isabs(name) and ".." not in Path(name).parts)
    return sorted(name for name in inside if os.path.isfile(graph.parent / name))


def _snapshot(spec: Spec) -> Path | None:
    """The hub's cached copy. Nothing is downloaded."""
    where = {key: spec.options[key] for key in ("revision", "cache_dir") if key in spec.options}
    try:
        from huggingface_hub import try_to_load_from_cache

        name = Path(spec.options.get("subfolder") or "", "config.json").as_posix()
        config = try_to_load_from_cache(spec.target, name, **where)
    except (ImportError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def is_pointer(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(LFS_POINTER)) == LFS_POINTER


def checkpoint_digests(spec: Spec, root: Path) -> dict[str, str]:
    return {label: file_digest(path) for label, path in checkpoint_files(spec, root).items()}


def changed_files(spec: Spec, root: Path, then: dict[str, str]) -> list[str]:
    """Those with other contents than `then`, and new ones that would be loaded in their place."""
    now = checkpoint_files(spec, root)
    changed = [label for label in now if label in then and file_digest(now[label]) != then[label]]
    # Not for a hub name: which format of the same weights is cached differs between machines.
    if spec.scheme == "hf" and os.path.isdir(root / os.path.expanduser(spec.target)):
        folder = glob.escape(portable(spec.target, root))
        formats = (fnmatch.filter(now, f"{folder}/{pattern}") for pattern in HF_WEIGHTS)
        changed += [label for label in next(filter(None, formats), []) if label not in then]
    return changed


def function_digest(target: str, root: Path) -> str | None:
    """Of the function that "module:name" names and what it uses in its file, without importing."""
    module, _, name = target.partition(":")
    folders = (Path(os.path.abspath(each)) for each in (*sys.path, str(root)))
    stems = [f.joinpath(*module.split(".")) for f in folders if "site-packages" not in f.parts]
    files = [Path(f"{stem}{end}") for stem in stems for end in (".py", "/__init__.py")]
    path = next(filter(os.path.isfile, files), None)
    if path is None or module.startswith("pytest_parity."):
        return None
    try:
        statements = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError):  # written for another Python
        return file_digest(path)
    wanted: set[str] = set()
    used: list[ast.stmt] = []
    fresh = {name.partition(".")[0]}
    while fresh:
        wanted |= fresh
        used = [statement for statement in statements if _defines(statement) & wanted]
        fresh = names_in(*used) - wanted
    return digest(list(map(outline, used)))


def _defines(statement: ast.stmt) -> set[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    stored = (n for n in ast.walk(statement) if isinstance(n, ast.Name))
    return {name.id for name in stored if isinstance(name.ctx, ast.Store)}
