"""Inputs in a file: tensors by name, or lines of text."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import backends
from ..core.tensors import Array
from ..errors import UsageError
from ..files import write_atomically
from ..formats.opening import open_checkpoint

FORMS = "an .npz, .npy, .safetensors or .json file of tensors by name, or a .txt file of texts"


def read_inputs(source: str | os.PathLike[str]) -> dict[str, Array] | list[str]:
    path = Path(source)
    try:
        if path.suffix.lower() == ".txt":
            lines = path.read_text(encoding="utf-8-sig").splitlines()
            found: Any = [line for line in lines if line.strip()]
        elif path.suffix.lower() == ".json":
            content = json.loads(path.read_bytes())
            table = content if isinstance(content, dict) else {"input": content}
            found = {name: _array(name, value) for name, value in table.items()}
        else:
            path.stat()  # or it would be looked for on the hub
            with open_checkpoint(path) as file:
                found = {name: np.array(entry.values()) for name, entry in file.entries.items()}
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or str(error).removeprefix(f"cannot read {path}: ")
        raise UsageError(f"cannot read the inputs in {path} ({why}); give {FORMS}") from None
    if not found:
        raise UsageError(f"{path} holds no inputs; give {FORMS}")
    return found  # type: ignore[no-any-return]


def _array(name: str, value: Any) -> Array:
    array = np.array(value)
    if array.dtype.kind not in "biuf" or not array.size:
        raise ValueError(f"{name!r} is not a list of numbers")
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def write_inputs(path: Path, inputs: Mapping[str, Any]) -> None:
    content = io.BytesIO()
    arrays: Any = {name: backends.export(value).values() for name, value in inputs.items()}
    np.savez(content, **arrays)
    write_atomically(path, content.getvalue())
