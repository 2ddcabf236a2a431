"""Inputs in a file: tensors by name, or lines of text."""

from __future__ import annotations

import io
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import backends
from ..core.tensors import Array
from ..errors import UsageError
from ..formats.opening import open_checkpoint
from ..seals import SEAL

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


def as_npz(inputs: Mapping[str, Any]) -> bytes:
    """With a place for a seal, in the archive's comment."""
    content = io.BytesIO()
    if texts := [name for name, value in inputs.items() if not backends.is_tensor(value)]:
        raise UsageError(f"--save-inputs: {texts[0]} is text, which an .npz file does not hold")
    arrays: Any = {name: backends.export(value).values() for name, value in inputs.items()}
    np.savez(content, **arrays)
    with zipfile.ZipFile(content, "a") as archive:
        archive.comment = SEAL.encode()
    return content.getvalue()
