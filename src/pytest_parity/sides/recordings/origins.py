"""The code that made a reference: its `py:` factory, and the releases of its libraries."""

from __future__ import annotations

import ast
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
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
    path = _source_of(module, root)
    if path is None:
        return None
    statements = _statements_in(path)
    if statements is None:
        return file_digest(path)
    return digest([outline(statement) for statement in _used_by(name, statements)])


def factory_digests(spec: Spec, root: Path) -> dict[str, str]:
    """Of a `py:` factory, and of all that it takes from the project's other modules."""
    digests: dict[str, str] = {}
    waiting = [spec.target] if spec.scheme == "py" else []
    while waiting:
        target = waiting.pop()
        if target not in digests and (found := function_digest(target, root)):
            digests[target] = found
            waiting += _imported_by(target, root)
    return digests


def changed_functions(digests: Mapping[str, str], root: Path) -> list[str]:
    """One whose file is not at hand counts as unchanged, as a checkpoint does."""
    return [
        f"py:{target}"
        for target, recorded in digests.items()
        if function_digest(target, root) not in (None, recorded)
    ]


def _source_of(module: str, root: Path) -> Path | None:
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


def _statements_in(path: Path) -> list[ast.stmt] | None:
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
        used = [statement for statement in statements if _defines(statement) & wanted]
        fresh = names_in(*used) - wanted
    return used


def _defines(statement: ast.stmt) -> set[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _imported_by(target: str, root: Path) -> Iterator[str]:
    """As "module:name", each thing that a function uses from another module of the project."""
    module, _, name = target.partition(":")
    path = _source_of(module, root)
    statements = _statements_in(path) if path else None
    if path is None or statements is None:
        return
    used = _used_by(name, statements)
    mentioned = names_in(*used) | {name.partition(".")[0]}
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for local_name, source, imported in _imports(statements, package):
        if local_name not in mentioned:
            continue
        if imported and _is_of_the_project(source, root):
            yield f"{source}:{imported}"
        # What is imported may be a module, of which the function mentions some attributes.
        holder = f"{source}.{imported}" if imported else source
        yield from _defined_in(holder, mentioned, root)


def _imports(statements: list[ast.stmt], package: str) -> Iterator[tuple[str, str, str | None]]:
    """Each name that an import binds, with its module and its name in that, if it has one."""
    for node in (inner for statement in statements for inner in ast.walk(statement)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.asname or alias.name.partition(".")[0], alias.name, None
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            source = ".".join(filter(None, (above, node.module)))
            for alias in node.names:
                yield alias.asname or alias.name, source, alias.name


def _defined_in(module: str, names: set[str], root: Path) -> list[str]:
    path = _source_of(module, root) if _is_of_the_project(module, root) else None
    statements = (_statements_in(path) if path else None) or []
    defined = {name for statement in statements for name in _defines(statement)}
    return [f"{module}:{name}" for name in sorted(defined & names)]


def _is_of_the_project(module: str, root: Path) -> bool:
    """The standard library differs from one Python to the next, and is no change of the user's."""
    return module.partition(".")[0] not in sys.stdlib_module_names and bool(module)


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
