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
    """Those that no test reads. `wanted` are those that some collected test does.

    `whole` are the modules whose tests were all collected. Of any other module that is still
    there, a recording may belong to a test that was only left out of this run.
    """
    unused = []
    for manifest in sorted(folder.glob("*/*.json")):
        module = folder.parent / f"{manifest.parent.name}.py"
        if manifest in wanted:
            continue
        if module in whole or not module.exists():
            unused.append(manifest)
    return unused


def orphans(folder: Path) -> list[Path]:
    """The tensor files that no manifest names, and the drafts that a killed run left."""
    named: set[str] = set()
    for manifest in folder.glob("*/*.json"):
        try:
            named.update(read_manifest(manifest)["files"])
        except Unreadable:
            return []  # it may name any of them
    tensor_files = [path for path in folder.glob(f"{TENSORS}/*") if FILE_NAME.fullmatch(path.name)]
    unnamed = [path for path in tensor_files if path.name not in named]
    drafts = list(folder.glob("*/.*.tmp"))
    return sorted(unnamed + drafts)
