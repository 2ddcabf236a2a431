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
from .checkpoints import is_lfs_pointer
from .keys import digest, file_digest

FORMAT = "pytest-parity recording"
VERSION = 1
TENSORS = "tensors"
# A tensor this large has a file to itself, so that tests which share it store it once.
OWN_FILE_BYTES = 1 << 18
# A model of 10,000 layers makes a manifest of about 10 MB.
MAX_JSON_BYTES = 1 << 27
FILE_NAME = re.compile(r"[0-9a-f]{24}\.safetensors")
# The safetensors code of each dtype that is stored as such. Any other is stored as bytes.
_CODES = {dtype: code for code, dtype in DTYPES.items() if dtype not in (*CODED, "complex64")}
_CODES["bfloat16"] = "BF16"
# What the reader of safetensors may raise for a header of any form.
_BAD_HEADER = (Damaged, ValueError, TypeError, LookupError, AttributeError, RecursionError)


class Unreadable(Exception):
    """What is wrong with a recording. The caller adds which one it is."""


@dataclass(frozen=True)
class Blob:
    """A tensor to be stored, which is named for its contents."""

    data: Array  # bytes
    dtype: str
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return digest(self.dtype, self.shape, hashlib.sha256(self.data.data).hexdigest())

    @property
    def element_bytes(self) -> int:
        """0 if it is empty, or is stored as bytes."""
        if self.dtype not in _CODES or not self.data.nbytes:
            return 0
        return self.data.nbytes // math.prod(self.shape)


def freeze(node: Any, buffers: list[Array], blobs: dict[str, Blob]) -> Any:
    """An encoded value as strict JSON, with its tensors named and put in `blobs`."""
    if isinstance(node, float) and not math.isfinite(node):
        return ["float", str(node)]
    if not isinstance(node, list):
        return node
    tag, *parts = node
    if tag == "other":
        return node
    if tag != "tensor":
        return [tag, *(freeze(part, buffers, blobs) for part in parts)]
    index, storage, dtype, shape, origin = parts
    blob = Blob(buffers[index], dtype, tuple(shape))
    name = blob.name
    blobs[name] = blob
    return ["tensor", name, storage, dtype, list(shape), origin]


def write(path: Path, content: dict[str, Any], blobs: dict[str, Blob]) -> dict[Path, int]:
    """Returns the files that make up the recording, with their sizes. The manifest is first."""
    folder = tensor_folder(path)
    sizes = {}
    for group in _groups(blobs):
        chunks = _as_safetensors(group)
        name = _file_name(chunks)
        write_atomically(folder / name, chunks)
        sizes[name] = sum(len(chunk) for chunk in chunks)

    manifest = {"format": FORMAT, "version": VERSION, **content, "files": sizes}
    text = _manifest_text({**manifest, "checksum": digest(manifest)})
    if len(text) > MAX_JSON_BYTES:  # it could not be read back
        limit = f"its manifest is over {MAX_JSON_BYTES >> 20} MiB, as when numbers come in lists"
        raise OSError(errno.EFBIG, limit)
    write_atomically(path, text)
    return {path: len(text), **{folder / name: size for name, size in sizes.items()}}


def tensor_folder(manifest: Path) -> Path:
    return manifest.parents[1] / TENSORS


def _groups(blobs: dict[str, Blob]) -> list[dict[str, Blob]]:
    """The tensors of each file: every large one alone, and then all the small ones together."""
    groups = []
    small = {}
    for name, blob in sorted(blobs.items()):
        if blob.data.nbytes < OWN_FILE_BYTES:
            small[name] = blob
        else:
            groups.append({name: blob})
    if small:
        groups.append(small)
    return groups


def _as_safetensors(blobs: dict[str, Blob]) -> list[bytes | memoryview]:
    """The file's bytes, in chunks, so that no tensor is copied."""
    # The widest first, so that each tensor is aligned for a reader that maps the file.
    names = sorted(blobs, key=lambda name: -blobs[name].element_bytes)
    entries = {}
    offset = 0
    for name in names:
        entries[name] = _header_entry(blobs[name], offset)
        offset += blobs[name].data.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header_size = len(header).to_bytes(8, "little")
    return [header_size + header, *(blobs[name].data.data for name in names)]


def _header_entry(blob: Blob, offset: int) -> dict[str, Any]:
    offsets = [offset, offset + blob.data.nbytes]
    if blob.dtype in _CODES:
        return {"dtype": _CODES[blob.dtype], "shape": blob.shape, "data_offsets": offsets}
    return {"dtype": "U8", "shape": blob.data.shape, "data_offsets": offsets}


def _file_name(chunks: list[bytes | memoryview]) -> str:
    checksum = hashlib.sha256()
    for chunk in chunks:
        checksum.update(chunk)
    return f"{checksum.hexdigest()[:24]}.safetensors"


def _manifest_text(manifest: dict[str, Any]) -> str:
    fields = [f' "{key}": {_one_item_to_a_line(value)}' for key, value in manifest.items()]
    return "{\n" + ",\n".join(fields) + "\n}\n"


def _one_item_to_a_line(value: Any) -> str:
    """So that a change shows in a diff without filling it."""
    if not isinstance(value, (dict, list)) or not value:
        return json.dumps(value)
    if isinstance(value, dict):
        opening, closing = "{", "}"
        lines = [f"{_compact(key)}:{_compact(item)}" for key, item in value.items()]
    else:
        opening, closing = "[", "]"
        lines = [_compact(item) for item in value]
    body = ",\n  ".join(lines)
    return f"{opening}\n  {body}\n {closing}"


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def read_manifest(path: Path) -> dict[str, Any]:
    """Without its checksum. Raises `Unreadable` unless it is as it was written."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise Unreadable(f"is over the limit of {MAX_JSON_BYTES >> 20} MiB for a manifest")
        _refuse_pointer(path, "is")
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        checksum = manifest.pop("checksum", None)
        is_intact = checksum == digest(manifest)
    except OSError as error:
        raise Unreadable(f"cannot be read ({error.strerror})") from None
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise Unreadable("is cut short or damaged: it is not a JSON manifest") from None
    _refuse_later_version(manifest)  # first, so that it is not called damaged
    if not is_intact or not _names_only_tensor_files(manifest):
        raise Unreadable("is damaged or was edited: it does not match its checksum")
    return manifest


def _refuse_later_version(manifest: dict[str, Any]) -> None:
    version = manifest.get("version")
    if manifest.get("format") == FORMAT and type(version) is int and version > VERSION:
        raise Unreadable(
            f"is of format version {version}, and this pytest-parity reads up to {VERSION}, so "
            "upgrade that if you can"
        )


def _names_only_tensor_files(manifest: dict[str, Any]) -> bool:
    """So that no manifest can lead to a file outside its folder."""
    files = manifest.get("files")
    return isinstance(files, dict) and all(FILE_NAME.fullmatch(name) for name in files)


def _refuse_pointer(path: Path, subject: str) -> None:
    if is_lfs_pointer(path):
        raise Unreadable(f"{subject} only a Git LFS pointer, so first try `git lfs pull`")


class RecordedTensors:
    """A recording's tensors by name. Every file is checked at once, and read when it is needed."""

    def __init__(self, manifest: Path, files: dict[str, int]) -> None:
        self._entries: dict[str, Entry] = {}
        for name, size in files.items():
            self._entries.update(_checked_entries(tensor_folder(manifest) / name, size))

    def __getitem__(self, name: str) -> Array:
        return self._entries[name].load().reshape(-1).view(np.uint8)


def _checked_entries(path: Path, recorded_size: int) -> dict[str, Entry]:
    label = f"{TENSORS}/{path.name}"
    if not path.is_file():
        raise Unreadable(f"is incomplete: {label} is missing")
    _refuse_pointer(path, f"is incomplete: {label} is")
    size = path.stat().st_size
    if size < recorded_size:
        raise Unreadable(f"is cut short: {label} has {size:,} of its {recorded_size:,} bytes")
    if not path.name.startswith(file_digest(path)):
        raise Unreadable(f"is damaged: {label} does not match its checksum")
    try:
        return read_safetensors(path).entries
    except _BAD_HEADER as error:
        raise Unreadable(f"is damaged: {label} is not safetensors ({error})") from None
