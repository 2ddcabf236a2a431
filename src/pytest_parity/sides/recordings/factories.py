"""What a `py:` factory is made of: its code in the project's own modules, and the files it names.

Nothing is imported, since the reference's libraries need not be there on a replay.
"""

from __future__ import annotations

import ast
import copy
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ..specs import Spec
from .checkpoint_files import is_weights
from .keys import MAX_PATH, digest, outline, portable
from .origins import names_defined_by, source_of, statements_in

# Stands for the statements that change what a module has imported, as a monkeypatch does.
PATCHES = "<patches>"


@dataclass
class FactoryParts:
    digests: dict[str, str] = field(default_factory=dict)  # by "module:name"
    files: list[str] = field(default_factory=list)


def parts_of_factory(spec: Spec, root: Path) -> FactoryParts:
    parts = FactoryParts()
    module_name, _, attribute = spec.target.partition(":")
    waiting = [(module_name, attribute.partition(".")[0])] if spec.scheme == "py" else []
    while waiting:
        module_name, name = waiting.pop()
        module = _ProjectModule.named(module_name, root)
        if module is None or f"{module_name}:{name}" in parts.digests:
            continue
        parts.digests[f"{module_name}:{name}"] = module.digest_of(name)
        parts.files += module.files_named_by(name)
        waiting += [(module_name, PATCHES), *module.used_by(name)]
    parts.files = sorted(set(parts.files))
    return parts


def with_files(spec: Spec, files: list[str]) -> Spec:
    """As if an option named them, so that they count as its checkpoint."""
    return replace(spec, options={**spec.options, "named by the factory": files})


def changed_parts(digests: Mapping[str, str], root: Path) -> list[str]:
    """A module that is not at hand counts as unchanged, as a checkpoint does."""
    changed = []
    for target, recorded in digests.items():
        module_name, _, name = target.partition(":")
        module = _ProjectModule.named(module_name, root)
        if module is not None and module.digest_of(name) != recorded:
            patches = f"what {module_name} does to its imports"
            changed.append(patches if name == PATCHES else f"py:{target}")
    return changed


@dataclass(frozen=True)
class _ProjectModule:
    name: str
    path: Path
    root: Path
    statements: list[ast.stmt]

    @classmethod
    def named(cls, name: str, root: Path) -> _ProjectModule | None:
        """None for one that is installed, absent, or written for another Python."""
        is_standard = name.partition(".")[0] in sys.stdlib_module_names
        path = source_of(name, root) if name and not is_standard else None
        statements = statements_in(path) if path else None
        if path is None or statements is None:
            return None
        return cls(name, path, root, [each for each in statements if not _is_main_guard(each)])

    def digest_of(self, name: str) -> str:
        code = [outline(_Bare().visit(copy.deepcopy(each))) for each in self._behind(name)]
        return digest(code, self._imports.get(name))

    def used_by(self, name: str) -> Iterator[tuple[str, str]]:
        """Each module and name that the code behind a name refers to."""
        nodes = [node for statement in self._behind(name) for node in ast.walk(statement)]
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        if name in self._imports and self._imports[name][1]:
            yield self._imports[name]
        for used in sorted(names):
            if used in self._imports or self._behind(used):
                yield self.name, used
            if used in self._imports:  # it may be a module, of which these attributes are used
                yield from self._defined_in(".".join(filter(None, self._imports[used])), attributes)
        for source in self._star_imports:
            yield from self._defined_in(source, names)

    def files_named_by(self, name: str) -> Iterator[str]:
        """The texts in its code that are paths, from the rootdir or from this module's folder."""
        for statement in self._behind(name):
            for node in ast.walk(statement):
                text = node.value if isinstance(node, ast.Constant) else None
                if isinstance(text, str) and _may_be_a_path(text):
                    paths = (folder / text for folder in (self.root, self.path.parent))
                    yield from (portable(str(p), self.root) for p in paths if _holds_a_model(p))

    def _behind(self, name: str) -> list[ast.stmt]:
        """The statements that define a name, or change what it stands for."""
        if name == PATCHES:
            return [each for each in self.statements if _changed_by(each) & self._imports.keys()]
        if name in self._imports:  # what changes that is among the patches
            return [each for each in self.statements if name in names_defined_by(each)]
        return [s for s in self.statements if name in names_defined_by(s) | _changed_by(s)]

    def _defined_in(self, module_name: str, names: set[str]) -> list[tuple[str, str]]:
        module = _ProjectModule.named(module_name, self.root)
        if module is None:
            return []
        known = [name for name in sorted(names) if name in module._imports or module._behind(name)]
        return [(module_name, name) for name in known]

    @cached_property
    def _imports(self) -> dict[str, tuple[str, str]]:
        """By the name that each binds: its module, and its name in that, or "" for a module."""
        return {local: (source, name) for local, source, name in self._bindings() if name != "*"}

    @property
    def _star_imports(self) -> list[str]:
        return [source for _, source, name in self._bindings() if name == "*"]

    def _bindings(self) -> Iterator[tuple[str, str, str]]:
        package = self.name if self.path.name == "__init__.py" else self.name.rpartition(".")[0]
        for node in ast.walk(ast.Module(self.statements, [])):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield alias.asname or alias.name.partition(".")[0], alias.name, ""
            elif isinstance(node, ast.ImportFrom):
                above = package.rsplit(".", node.level - 1)[0] if node.level else ""
                source = ".".join(filter(None, (above, node.module)))
                for alias in node.names:
                    yield alias.asname or alias.name, source, alias.name


class _Bare(ast.NodeTransformer):
    """Takes out what changes no result: docstrings, annotations, and the order of imports."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Import(self, node: ast.Import) -> None:
        """Each name that one binds has a digest of its own."""

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        """The same."""

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return self.generic_visit(ast.Assign([node.target], node.value or ast.Constant(...)))


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _changed_by(statement: ast.stmt) -> set[str]:
    """The names that a statement may change in place: `a.b = c`, `a[b] = c` or `a.update(b)`."""
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return set()
    targets: list[ast.expr] = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            is_setattr = ast.unparse(node.value.func) == "setattr"
            targets += node.value.args[:1] if is_setattr else [node.value.func]
        elif isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(
            node.ctx, ast.Load
        ):
            targets.append(node)
    return {name for name in map(_first_name, targets) if name}


def _first_name(node: ast.expr) -> str | None:
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _may_be_a_path(text: str) -> bool:
    return bool(text.strip("./")) and len(text) < MAX_PATH and "\0" not in text


def _holds_a_model(path: Path) -> bool:
    """Any word may be the name of some folder, so a folder counts only if it has weights."""
    if os.path.isdir(path):
        return any(map(is_weights, os.listdir(path)))
    return os.path.isfile(path) and path.suffix != ".py"
