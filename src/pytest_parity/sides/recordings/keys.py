"""Digests of what was asked of a reference: equal on every machine, and for equal values alone."""

from __future__ import annotations

import ast
import functools
import hashlib
import json
import linecache
import os
import re
import sys
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ...backends.local import local_model
from ..proxy import Proxy, remote_of
from ..worker.codec import Encoder

# From a loss through its helpers to their settings, with room to spare.
MAX_STEPS = 8
# A longer string is a prompt, not a path.
MAX_PATH = 1024


def digest(*data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: str | Path) -> str:
    status = os.stat(path)
    return _file_digest(os.fspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.cache
def _file_digest(path: str, *version: int) -> str:
    total = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            total.update(block)
    return total.hexdigest()[:24]


def portable(text: str, root: Path) -> str:
    """With paths under the rootdir made relative, since it lies elsewhere in each checkout."""
    return text.replace(f"{root}{os.sep}", "")


class Describer:
    """Turns arguments into JSON data. With `files`, a path stands for that file's contents."""

    def __init__(self, root: Path, *, files: bool = True) -> None:
        self.root, self.files = root, files
        self._within: list[int] = []

    def __call__(self, value: Any) -> Any:
        encoder = Encoder(self._other)

        def walk(node: Any) -> Any:
            if isinstance(node, str):
                pathlike = len(node) < MAX_PATH and ("." in node or os.sep in node)
                named = self.files and pathlike and os.path.isfile(node)
                return ["file", file_digest(node)] if named else portable(node, self.root)
            if not isinstance(node, list) or node[0] == "other":
                return node
            if node[0] == "tensor":  # not by its framework, which may be missing on replay
                return [*node[3:5], hashlib.sha256(encoder.buffers[node[1]].data).hexdigest()]
            return walk(node[1]) if node[0] == "text" else [node[0], *map(walk, node[1:])]

        return walk(encoder.encode(value))

    def _other(self, value: Any) -> Any:
        if isinstance(value, Proxy):
            return remote_of(value).identity
        if id(value) in self._within or len(self._within) > MAX_STEPS:
            return type(value).__name__
        self._within.append(id(value))
        try:
            return self(self._parts(value))
        finally:
            self._within.pop()

    def _parts(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return _function(value)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if model := local_model(value):
            own = getattr(type(value), "forward", None) or getattr(type(value), "call", None)
            layers = [(layer.type, layer.settings) for layer in model.layers()]
            return own, layers, list(model.fingerprints("float32").values())
        if isinstance(value, (ModuleType, type)) or hasattr(value, "__name__"):
            return str(value.__name__)
        state = getattr(value, "__dict__", None) or re.sub(r" at 0x\w+", "", repr(value))
        return type(value).__name__, type(value).__call__ if callable(value) else None, state


def _function(function: FunctionType) -> Any:
    """Its source and the values that it names. Bytecode would differ from Python to Python."""
    code = function.__code__
    known = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        try:
            known[name] = cell.cell_contents
        except ValueError:  # not yet bound
            continue
    if _is_installed(code.co_filename):  # a library's release is no part of the test
        return function.__qualname__, getattr(function, "__wrapped__", None)
    nodes = _definitions(code)
    names = sorted(names_in(*nodes) or code.co_names)
    known = {**{n: function.__globals__[n] for n in names if n in function.__globals__}, **known}
    for name, module in list(known.items()):
        if isinstance(module, ModuleType) and not _is_installed(vars(module).get("__file__")):
            known |= {f"{name}.{n}": vars(module)[n] for n in names if n in vars(module)}
    source = digest(list(map(outline, nodes)) or [code.co_code.hex(), _literals(code)])
    return source, known, function.__defaults__, function.__kwdefaults__


def _is_installed(path: str | None) -> bool:
    homes = os.path.dirname(os.__file__), str(Path(__file__).parents[2])
    return path is None or "site-packages" in path or path.startswith(homes)


def _definitions(code: CodeType) -> list[ast.AST]:
    linecache.checkcache(code.co_filename)
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return []
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, (ast.Lambda, ast.FunctionDef))
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(n.lineno for n in [node, *getattr(node, "decorator_list", ())])
        == code.co_firstlineno
    ]
    # Both sides' losses may share a line, and an edit to the candidate's should not count.
    alike = [n for n in found if isinstance(n, ast.Lambda) and _compiles_to(n, code)]
    return [*(alike or found)]


def _compiles_to(node: ast.Lambda, code: CodeType) -> bool:
    compiled = compile(ast.Expression(node), "", "eval").co_consts
    own = next(each for each in compiled if isinstance(each, CodeType))
    return _literals(own) == _literals(code)


def _literals(code: CodeType) -> list[str]:
    constants = (repr(each) for each in code.co_consts if not isinstance(each, CodeType))
    return sorted({*code.co_names, *code.co_freevars, *constants})


def names_in(*nodes: ast.AST) -> set[str]:
    inner = (each for node in nodes for each in ast.walk(node))
    return {getattr(each, "id", None) or getattr(each, "attr", "") for each in inner} - {""}


def outline(node: Any) -> Any:
    """Code without its comments and layout, and without the empty fields that releases add."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        return [type(node).__name__, {k: outline(v) for k, v in ast.iter_fields(node) if v}]
    return list(map(outline, node)) if isinstance(node, list) else node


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
