"""Writing files so that a crash or a full disk loses nothing."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from .errors import UsageError


def write_atomically(path: str | Path, content: str | bytes | Iterable[bytes | memoryview]) -> None:
    """Replace `path` with `content` in one step, or leave it as it was."""
    target = Path(os.path.realpath(path))
    if isinstance(content, str):
        content = content.encode("utf-8", "backslashreplace")
    parts = [content] if isinstance(content, bytes) else content
    if target.exists() and not target.is_file():  # a device or a pipe must not be renamed over
        with open(target, "wb") as stream:
            stream.writelines(parts)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft(target)
    try:
        with open(draft, "wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def require_writable(path: str | Path, flag: str) -> None:
    """Refuse an output path before the work that would fill it is done."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise UsageError(f"{flag}: {path} is a folder; give a file name")
    if target.exists() and not target.is_file():
        return
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _draft(target).touch()
        _draft(target).unlink()
    except OSError as error:
        raise UsageError(
            f"{flag}: cannot write {path} ({error.strerror}); choose another path"
        ) from None


def _draft(target: Path) -> Path:
    return target.with_name(f".{target.name[:100]}.{os.getpid()}.tmp")
