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
from ..formats.checkpoint import why_unread
from ..formats.json_values import read_json
from ..formats.limits import HEADER_BYTES, Damaged
from ..formats.opening import open_checkpoint
from ..seals import SEAL

FORMS = "an .npz, .npy, .safetensors or .json file of tensors by name, or a .txt file of texts"


def read_inputs(source: str | os.PathLike[str]) -> dict[str, Array] | list[str]:
    path = Path(source)
    try:
        inputs = _read(path)
    except (OSError, ValueError, Damaged) as error:
        why = why_unread(error)
        raise UsageError(f"cannot read the inputs in {path} ({why}); give {FORMS}") from None
    if not inputs:
        raise UsageError(f"{path} holds no inputs; give {FORMS}")
    return inputs


def _read(path: Path) -> dict[str, Array] | list[str]:
    if path.suffix.lower() == ".txt":
        return _texts(_content(path))
    if path.suffix.lower() == ".json":
        content = read_json(_content(path))
        table = content if isinstance(content, dict) else {"input": content}
        return {name: _array(name, value) for name, value in table.items()}
    path.stat()  # or it would be looked for on the hub
    with open_checkpoint(path) as file:
        if file.unread:  # the models would be run without it
            raise Damaged(f"{file.unread[0].name}: {file.unread[0].why}")
        return {name: np.array(entry.values()) for name, entry in file.entries.items()}


def _content(path: Path) -> bytes:
    if path.stat().st_size > HEADER_BYTES:
        raise Damaged(f"it is over the limit of {HEADER_BYTES >> 20} MiB for text")
    return path.read_bytes()


def _texts(content: bytes) -> list[str]:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise Damaged(
            f"it is not UTF-8 or UTF-16 text at byte {error.start:,}; save it as UTF-8"
        ) from None
    return [line for line in text.splitlines() if line.strip()]


def _array(name: str, value: Any) -> Array:
    # As objects first: numpy would give every item the room of the longest string among them.
    items = np.array(value, dtype=object).ravel()
    if any(isinstance(item, list) for item in items):
        raise Damaged(f"the rows of {name!r} differ in length; pad them")
    if not items.size or not all(isinstance(item, (int, float)) for item in items):
        raise Damaged(f"{name!r} is not a list of numbers")
    array = np.array(value)
    if array.dtype == object:
        raise Damaged(f"{name!r} has an integer that is too large for 64 bits")
    if array.dtype.kind != "f":
        return array
    if (np.abs(array[np.isfinite(array)]) > np.finfo(np.float32).max).any():
        raise Damaged(f"{name!r} has a number that is too large for float32")
    return array.astype(np.float32)


def as_npz(inputs: Mapping[str, Any]) -> bytes:
    """With a place for a seal, in the archive's comment."""
    content = io.BytesIO()
    arrays: dict[str, Any] = {}
    for name, value in inputs.items():
        if not backends.is_tensor(value):
            raise UsageError(f"--save-inputs: {name} is text; give it to --inputs in a .txt file")
        arrays[name] = backends.export(value).values()
    np.savez(content, **arrays)
    with zipfile.ZipFile(content, "a") as archive:
        archive.comment = SEAL.encode()
    return content.getvalue()
