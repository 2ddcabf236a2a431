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
_NEAR = 4096  # bytes. So a model's file is known for none of ours without being read


def write_sealed(path: str | Path, content: str | bytes, flag: str) -> None:
    require_replaceable(path, flag)  # it may have been changed during a long check
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    try:
        write_atomically(path, data.replace(SEAL.encode(), _seal_of(data), 1))
    except OSError as error:
        raise UsageError(
            f"{flag}: cannot write {path} ({error.strerror}); make room, or choose another path"
        ) from None


def require_replaceable(path: str | Path, flag: str) -> None:
    """Refuse an output path before the work that would fill it is done."""
    require_writable(path, flag)
    if os.path.isfile(path) and os.path.getsize(path) and not is_as_written(path):
        raise UsageError(
            f"{flag}: {path} is there already, and is not as parity wrote it; choose another "
            "path, or delete it first"
        )


def is_as_written(path: str | Path) -> bool:
    with open(path, "rb") as file:
        ends = file.read(_NEAR)
        file.seek(max(os.path.getsize(path) - _NEAR, 0))
        found = _ANY_SEAL.search(ends + file.read())
        if found is None:
            return False
        file.seek(0)
        return _seal_of(file.read().replace(found[0], SEAL.encode(), 1)) == found[0]


def _seal_of(unsealed: bytes) -> bytes:
    # git may change a checkout's line ends, which is no edit of the user's.
    checksum = hashlib.sha256(unsealed.replace(b"\r\n", b"\n")).hexdigest()
    return f"parity-seal-{checksum[:16]}".encode()
