"""Digests of the source of the functions that ran beside a reference."""

from __future__ import annotations

import ast
import os
import sys
from pathlib import Path

from .keys import digest, file_digest, names_in, outline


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
