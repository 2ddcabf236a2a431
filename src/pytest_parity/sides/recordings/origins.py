"""The code beside a recorded reference: its `py:` functions, and its libraries' releases."""

from __future__ import annotations

import ast
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

from ...errors import UsageError
from ..specs import Spec
from .keys import digest, file_digest, names_in, outline

# Another interpreter only starts and reads a few files.
ASKING_SECONDS = 30
_PRINT_VERSIONS = """
import json, sys
from importlib import metadata
found = {name: next(iter(metadata.distributions(name=name)), None) for name in sys.argv[1:]}
print(json.dumps({name: each.version for name, each in found.items() if each}))
"""


def function_digest(target: str, root: Path) -> str | None:
    """Of the function that "module:name" names and what it uses in its file, without importing.

    None for one that is installed, or not at hand.
    """
    module, _, name = target.partition(":")
    path = source_of(module, root)
    if path is None:
        return None
    statements = statements_in(path)
    if statements is None:
        return file_digest(path)
    return digest([outline(statement) for statement in _used_by(name, statements)])


def changed_functions(digests: Mapping[str, str], root: Path) -> list[str]:
    """One whose file is not at hand counts as unchanged, as a checkpoint does."""
    return [
        f"py:{target}"
        for target, recorded in digests.items()
        if function_digest(target, root) not in (None, recorded)
    ]


def source_of(module: str, root: Path) -> Path | None:
    if module.startswith("pytest_parity."):
        return None
    for entry in (*sys.path, str(root)):
        folder = Path(os.path.abspath(entry))
        if "site-packages" in folder.parts:
            continue
        stem = folder.joinpath(*module.split("."))
        for path in (Path(f"{stem}.py"), stem / "__init__.py"):
            if os.path.isfile(path):
                return path
    return None


def statements_in(path: Path) -> list[ast.stmt] | None:
    """None if it is written for another Python."""
    try:
        return ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError):
        return None


def _used_by(name: str, statements: list[ast.stmt]) -> list[ast.stmt]:
    """The statements that define a name, those that define what they mention, and so on."""
    wanted: set[str] = set()
    used: list[ast.stmt] = []
    fresh = {name.partition(".")[0]}
    while fresh:
        wanted |= fresh
        used = [statement for statement in statements if names_defined_by(statement) & wanted]
        fresh = names_in(*used) - wanted
    return used


def names_defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def installed_versions(libraries: Iterable[str], spec: Spec, root: Path) -> dict[str, str]:
    """In the reference's interpreter. Those that are not at hand there are left out."""
    names = sorted(set(libraries))
    if spec.python is None:
        found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
        return {name: package.version for name, package in found.items() if package}
    try:
        command = [str(spec.under(root).python), "-c", _PRINT_VERSIONS, *names]
        done = subprocess.run(command, capture_output=True, check=True, timeout=ASKING_SECONDS)
        return dict(json.loads(done.stdout))
    except (UsageError, OSError, ValueError, subprocess.SubprocessError):
        return {}


def changed_libraries(recorded: Mapping[str, str], spec: Spec, root: Path) -> str | None:
    """A note. The recording still stands for the reference as it was, which an upgrade may want."""
    installed = installed_versions(recorded, spec, root) if recorded else {}
    changes = [
        f"{name} {recorded[name]}, and {version} is installed"
        for name, version in installed.items()
        if _release(version) != _release(recorded[name])
    ]
    if not changes:
        return None
    return (
        f"the reference was recorded with {'; '.join(changes)}. The port is held to the reference "
        "as it was then; to follow the library, renew the recording with --parity-record"
    )


def _release(version: str) -> str:
    """Without the build, as in 2.5.1+cpu."""
    return version.partition("+")[0]
