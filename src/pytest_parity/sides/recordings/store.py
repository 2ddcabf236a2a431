"""A recording on disk: a JSON manifest, and safetensors files named for their contents.

docs/formats.md describes it. A recording's tensors are written first and its manifest last, each
in one step, so the earlier recording stays whole until the new one is.
"""

from __future__ import annotations

import errno
import hashlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...core.tensors import Array
from ...files import write_atomically
from ...formats.checkpoint import Entry
from ...formats.dtypes import CODED
from ...formats.limits import Damaged
from ...formats.safetensors import DTYPES, read_safetensors
from .checkpoints import is_pointer
from .keys import digest, file_digest

FORMAT = "pytest-parity recording"
VERSION = 1
TENSORS = "tensors"
# A tensor this large has a file to itself, so that tests which share it store it once.
OWN_FILE_BYTES = 1 << 18
# A model of 10,000 layers makes a manifest of about 10 MB.
MAX_JSON_BYTES = 1 << 27
FILE_NAME = re.compile(r"[0-9a-f]{24}\.safetensors")
_DTYPES = {dtype: code for code, dtype in DTYPES.items() if dtype not in (*CODED, "complex64")}
_DTYPES["bfloat16"] = "BF16"


class Unreadable(Exception):
    """What is wrong with a recording. The caller adds which one it is."""


@dataclass(frozen=True)
class Blob:
    data: Array  # bytes
    dtype: str
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return digest(self.dtype, self.shape, hashlib.sha256(self.data.data).hexdigest())


def freeze(node: Any, buffers: list[Array], blobs: dict[str, Blob]) -> Any:
    """An encoded value as strict JSON, with its tensors named and put in `blobs`."""
    if isinstance(node, float) and not math.isfinite(node):
        return ["float", str(node)]
    if not isinstance(node, list) or node[0] == "other":
        return node
    if node[0] != "tensor":
        return [node[0], *(freeze(part, buffers, blobs) for part in node[1:])]
    _, index, storage, dtype, shape, origin = node
    blob = Blob(buffers[index], dtype, tuple(shape))
    blobs[name := blob.name] = blob
    return ["tensor", name, storage, dtype, list(shape), origin]


def write(path: Path, content: dict[str, Any], blobs: dict[str, Blob]) -> dict[Path, int]:
    """The files that make up the recording, with their sizes."""
    small = {n: blob for n, blob in sorted(blobs.items()) if blob.data.nbytes < OWN_FILE_BYTES}
    groups = [{n: blob} for n, blob in sorted(blobs.items()) if n not in small]
    files = {}
    for group in groups + [small] * bool(small):
        parts = _safetensors(group)
        total = hashlib.sha256()
        for part in parts:
            total.update(part)
        name = f"{total.hexdigest()[:24]}.safetensors"
        write_atomically(tensor_folder(path) / name, parts)
        files[name] = sum(map(len, parts))
    content = {"format": FORMAT, "version": VERSION, **content, "files": files}
    text = _layout({**content, "checksum": digest(content)})
    if len(text) > MAX_JSON_BYTES:  # it could not be read back
        limit = f"its manifest is over {MAX_JSON_BYTES >> 20} MiB, as when numbers come in lists"
        raise OSError(errno.EFBIG, limit)
    write_atomically(path, text)
    return {path: len(text), **{tensor_folder(path) / n: size for n, size in files.items()}}


def tensor_folder(manifest: Path) -> Path:
    return manifest.parents[1] / TENSORS


def _layout(content: dict[str, Any]) -> str:
    """A line for each entry, so that a change shows in a diff without filling it."""

    def entry(key: str, value: Any) -> str:
        if not value or not isinstance(value, (dict, list)):
            return f' "{key}": {json.dumps(value)}'
        items = [dict([each]) for each in value.items()] if isinstance(value, dict) else value
        lines = [json.dumps(item, separators=(",", ":"), allow_nan=False) for item in items]
        ends = "{}" if isinstance(value, dict) else "[]"
        inner = ",\n  ".join(line[1:-1] if ends == "{}" else line for line in lines)
        return f' "{key}": {ends[0]}\n  {inner}\n {ends[1]}'

    return "{\n" + ",\n".join(entry(*item) for item in content.items()) + "\n}\n"


def _safetensors(blobs: dict[str, Blob]) -> list[bytes | memoryview]:
    header, offset = {}, 0
    # The widest first, so that each tensor is aligned for a reader that maps the file.
    ordered = sorted(blobs.items(), key=lambda item: -_width(item[1]))
    for name, blob in ordered:
        shape = blob.shape if blob.dtype in _DTYPES else blob.data.shape  # others go as bytes
        span = [offset, offset := offset + blob.data.nbytes]
        header[name] = {
            "dtype": _DTYPES.get(blob.dtype, "U8"),
            "shape": shape,
            "data_offsets": span,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *(blob.data.data for _, blob in ordered)]


def _width(blob: Blob) -> int:
    return blob.data.nbytes // (math.prod(blob.shape) or 1) if blob.dtype in _DTYPES else 0


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise Unreadable(f"is over the limit of {MAX_JSON_BYTES >> 20} MiB for a manifest")
        _refuse_pointer(path, "is")
        content = json.loads(path.read_bytes())
        checksum = content.pop("checksum", None)
        intact = checksum == digest(content)
    except OSError as error:
        raise Unreadable(f"cannot be read ({error.strerror})") from None
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise Unreadable("is cut short or damaged: it is not a JSON manifest") from None
    version = content.get("version")
    if content.get("format") == FORMAT and type(version) is int and version > VERSION:
        raise Unreadable(
            f"is of format version {version}, and this pytest-parity reads up to {VERSION}, so "
            "upgrade that if you can"
        )
    files = content.get("files")
    if not intact or not isinstance(files, dict) or not all(map(FILE_NAME.fullmatch, files)):
        raise Unreadable("is damaged or was edited: it does not match its checksum")
    manifest: dict[str, Any] = content
    return manifest


def _refuse_pointer(path: Path, subject: str) -> None:
    if is_pointer(path):
        raise Unreadable(f"{subject} only a Git LFS pointer, so first try `git lfs pull`")


class Tensors:
    """A recording's tensors by name. Every file is checked at once, and read when it is needed."""

    def __init__(self, manifest: Path, files: dict[str, int]) -> None:
        self._entries: dict[str, Entry] = {}
        for name, size in files.items():
            path, label = tensor_folder(manifest) / name, f"{TENSORS}/{name}"
            if not path.is_file():
                raise Unreadable(f"is incomplete: {label} is missing")
            _refuse_pointer(path, f"is incomplete: {label} is")
            if (found := path.stat().st_size) < size:
                raise Unreadable(f"is cut short: {label} has {found:,} of its {size:,} bytes")
            if not name.startswith(file_digest(path)):
                raise Unreadable(f"is damaged: {label} does not match its checksum")
            try:
                self._entries |= read_safetensors(path).entries
            except (
                Damaged,
                ValueError,
                TypeError,
                LookupError,
                AttributeError,
                RecursionError,
            ) as error:
                raise Unreadable(f"is damaged: {label} is not safetensors ({error})") from None

    def __getitem__(self, name: str) -> Array:
        return self._entries[name].load().reshape(-1).view(np.uint8)
