"""A checksum in each file that we write, so that we replace only our own, unchanged work."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path

from .errors import UsageError
from .files import require_writable, write_atomically

# A file has this near its start or its end, and `write_sealed` puts the checksum in its zeros.
SEAL = "parity-seal-" + "0" * 16
_ANY_SEAL = re.compile(rb"parity-seal-[0-9a-f]{16}")
# Only so many bytes at each end are searched, so that a model's file is not read in full.
_END_BYTES = 4096


def write_sealed(path: str | Path, content: str | bytes, flag: str) -> None:
    require_replaceable(path, flag)  # it may have been changed during a long check
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    sealed = data.replace(SEAL.encode(), _seal_of(data), 1)
    try:
        write_atomically(path, sealed)
    except OSError as error:
        raise UsageError(
            f"{flag}: cannot write {path} ({error.strerror}); make room, or choose another path"
        ) from None


def require_replaceable(path: str | Path, flag: str) -> None:
    """Refuse an output path before the work that would fill it is done."""
    require_writable(path, flag)
    has_content = os.path.isfile(path) and os.path.getsize(path) > 0
    if has_content and not is_as_written(path):
        raise UsageError(
            f"{flag}: {path} is there already, and is not as parity wrote it; choose another "
            "path, or delete it first"
        )


def is_as_written(path: str | Path) -> bool:
    """Whether the file has a seal of ours that fits its contents."""
    seal = _find_seal(path)
    if seal is None:
        return False
    unsealed = Path(path).read_bytes().replace(seal, SEAL.encode(), 1)
    return _seal_of(unsealed) == seal


def _find_seal(path: str | Path) -> bytes | None:
    with open(path, "rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(os.path.getsize(path) - _END_BYTES, 0))
        end = file.read()
    match = _ANY_SEAL.search(start + end)
    return match[0] if match else None


def _seal_of(unsealed: bytes) -> bytes:
    # git may change a checkout's line ends, which is no edit of the user's.
    checksum = hashlib.sha256(unsealed.replace(b"\r\n", b"\n")).hexdigest()
    return f"parity-seal-{checksum[:16]}".encode()
