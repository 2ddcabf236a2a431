"""Digests of the files that a reference is made from, for those that are at hand."""

from __future__ import annotations

import ast
import os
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


def checkpoint_files(spec: Spec, root: Path) -> dict[str, Path]:
    """What the spec and its options name, by a label that is the same in every checkout."""
    options = leaves(spec.options).values()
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
    elif os.path.isdir(path):
        inside = [file.relative_to(path) for file in sorted(path.rglob("*")) if file.is_file()]
        for file in inside if len(inside) <= MAX_FILES else ():
            hidden = any(part.startswith((".", "__parity__")) for part in file.parts)
            if not hidden and file.suffix not in PROSE:
                yield f"/{file.as_posix()}", path / file


def _snapshot(spec: Spec) -> Path | None:
    """The hub's cached copy. Nothing is downloaded."""
    where = {key: spec.options[key] for key in ("revision", "cache_dir") if key in spec.options}
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(spec.target, "config.json", **where)
    except (ImportError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def is_pointer(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(LFS_POINTER)) == LFS_POINTER


def checkpoint_digests(spec: Spec, root: Path, only: list[str] | None = None) -> dict[str, str]:
    files = checkpoint_files(spec, root).items()
    return {label: file_digest(path) for label, path in files if only is None or label in only}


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
