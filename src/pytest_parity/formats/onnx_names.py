"""What an exporter's names and annotations say about the model that a graph came from."""

from __future__ import annotations

import ast
import re
from typing import Any

_AUTHORED = re.compile(r"\w+(\.\w+)+")
_GENERATED = re.compile(r"::|/|^const|^scalar_tensor|(^|_)\d+$", re.IGNORECASE)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def is_path(name: str) -> bool:
    """Whether a tensor kept its dotted name from the state dict."""
    return bool(_AUTHORED.fullmatch(name))


def is_data(name: str, dtype: str, size: int) -> bool:
    """Whether a stored tensor is a weight or a table, and not a literal such as an axis or 0.5."""
    if "float" in dtype:
        return size > 1 or is_path(name) or not _GENERATED.search(name)
    return size > 1 and (dtype in ("int8", "uint8") or is_path(name))


def module_of(node: Any) -> str | None:
    """The path of the torch module that made a node, from either of torch's exporters."""
    scopes = _annotation(node, "name_scopes")
    if scopes:
        try:
            return str(ast.literal_eval(scopes)[-2])  # the last is the operation
        except (ValueError, SyntaxError, IndexError, TypeError):
            return None
    if not node.name.startswith("/"):
        return None
    parts = node.name.split("/")[1:-1]
    # A child of a Sequential repeats its parent: /layer1/layer1.0/conv1.
    with_next = zip(parts, [*parts[1:], ""])
    return ".".join(part for part, child in with_next if not child.startswith(f"{part}."))


def origin_of(node: Any) -> str | None:
    """The torch module, and the innermost line of code outside torch itself."""
    module = module_of(node)
    frames = _FRAME.findall(_annotation(node, "stack_trace"))
    lines = [f"{file}:{line}" for file, line in frames if not re.search(r"[/\\]torch[/\\]", file)]
    named = [f"the torch module {module}"] if module else []
    return ", ".join(named + lines[-1:]) or None


def _annotation(node: Any, key: str) -> str:
    return next((p.value for p in node.metadata_props if p.key == f"pkg.torch.onnx.{key}"), "")
