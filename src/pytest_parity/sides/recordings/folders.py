"""Where a test's recording lies, and which recordings no test reads."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection
from pathlib import Path

from .store import FILE_NAME, TENSORS, Unreadable, read_manifest

# With the rest of a path, this stays inside the 260 characters that Windows allows.
SLUG_LENGTH = 60


def recording_path(folder: Path, module: Path, test: str) -> Path:
    """A test's name is any text, so it gives only letters and digits to the file's name."""
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", test)[:SLUG_LENGTH].strip("-")
    unique = hashlib.sha256(test.encode(errors="backslashreplace")).hexdigest()[:8]
    return folder / module.stem / f"{slug}-{unique}.json"


def unused_manifests(folder: Path, whole: Collection[Path], wanted: Collection[Path]) -> list[Path]:
    """Those whose module is gone, or is among those collected `whole` and has no such test."""
    found = []
    for manifest in sorted(folder.glob("*/*.json")):
        module = folder.parent / f"{manifest.parent.name}.py"
        if manifest not in wanted and (module in whole or not module.exists()):
            found.append(manifest)
    return found


def orphans(folder: Path) -> list[Path]:
    """The tensor files that no manifest names, and the drafts that a killed run left."""
    named: set[str] = set()
    for manifest in folder.glob("*/*.json"):
        try:
            named.update(read_manifest(manifest)["files"])
        except Unreadable:
            return []  # it may name any of them
    tensors = (path for path in folder.glob(f"{TENSORS}/*") if FILE_NAME.fullmatch(path.name))
    return sorted([*(p for p in tensors if p.name not in named), *folder.glob("*/.*.tmp")])
