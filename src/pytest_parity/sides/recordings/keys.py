"""Digests of what was asked of a reference: equal on every machine, and for equal values alone."""

from __future__ import annotations

import ast
import functools
import hashlib
import json
import linecache
import os
import re
from contextlib import suppress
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
        return self._described(encoder.encode(value), encoder.buffers)

    def _described(self, node: Any, buffers: list[Any]) -> Any:
        if isinstance(node, str):
            return self._text(node)
        if not isinstance(node, list) or node[0] == "other":
            return node
        if node[0] == "tensor":  # not by its framework, which may be missing on replay
            _, index, _, dtype, shape, _ = node
            return [dtype, shape, hashlib.sha256(buffers[index].data).hexdigest()]
        if node[0] == "text":
            return self._described(node[1], buffers)
        return [node[0], *(self._described(part, buffers) for part in node[1:])]

    def _text(self, text: str) -> Any:
        may_be_path = len(text) < MAX_PATH and ("." in text or os.sep in text)
        if self.files and may_be_path and os.path.isfile(text):
            return ["file", file_digest(text)]
        return portable(text, self.root)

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
    if _is_installed(code.co_filename):  # a library's release is no part of the test
        return function.__qualname__, getattr(function, "__wrapped__", None)
    nodes = _definitions(code)
    names = sorted(names_in(*nodes) or code.co_names)
    if nodes:
        source = digest([outline(node) for node in nodes])
    else:  # as for a function that was typed at a prompt
        source = digest([code.co_code.hex(), _literals(code)])
    return source, _values_named(function, names), function.__defaults__, function.__kwdefaults__


def _values_named(function: FunctionType, names: list[str]) -> dict[str, Any]:
    """Its globals, its closure, and what it takes from the project's own modules."""
    values = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not yet bound
            values[name] = cell.cell_contents
    for name, module in list(values.items()):
        if isinstance(module, ModuleType) and not _is_installed(vars(module).get("__file__")):
            values |= {f"{name}.{n}": vars(module)[n] for n in names if n in vars(module)}
    return values


def _is_installed(path: str | None) -> bool:
    homes = os.path.dirname(os.__file__), str(Path(__file__).parents[2])
    return path is None or "site-packages" in path or path.startswith(homes)


def _definitions(code: CodeType) -> list[ast.AST]:
    linecache.checkcache(code.co_filename)
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return []
    definitions = [node for node in ast.walk(tree) if _is_definition_of(node, code)]
    # Both sides' losses may share a line, and an edit to the candidate's should not count.
    alike = [n for n in definitions if isinstance(n, ast.Lambda) and _compiles_to(n, code)]
    return [*(alike or definitions)]


def _is_definition_of(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return code.co_name == "<lambda>" and node.lineno == code.co_firstlineno
    if isinstance(node, ast.FunctionDef):
        first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return node.name == code.co_name and first_line == code.co_firstlineno
    return False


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
