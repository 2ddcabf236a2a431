"""One file of two models' folders. A recording has only its digest, as it may hold a secret."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...formats.companions import FileComparison, are_alike, compare_files
from ...formats.limits import HEADER_BYTES
from ...seals import is_as_written
from ...sides.recordings.keys import file_digest
from ...sides.recordings.scopes import Unavailable
from ..examining.pair import Models

LABEL = "files"


def compared_file(models: Models, name: str) -> FileComparison:
    reference, candidate = models
    cand_file = candidate.file(name)
    try:
        return compare_files(reference.file(name), cand_file)
    except Unavailable:
        alike = reference.archive.kept(LABEL).get(name)
    if alike is None:
        is_lone = cand_file is not None and not is_as_written(cand_file)
        return FileComparison("only the second" if is_lone else "absent")
    if cand_file is None:
        return FileComparison("only the first")
    return FileComparison("alike" if _print_of(cand_file) in alike else "unlike")


def keep_file_prints(models: Models, names: Iterable[str]) -> None:
    """For each of the reference's files: its print, and that of the port's if the two are alike."""
    reference, candidate = models
    prints = {}
    for name in sorted(set(names)):
        ref_file, cand_file = reference.file(name), candidate.file(name)
        if ref_file is None or is_as_written(ref_file):
            continue
        prints[name] = [_print_of(ref_file)]
        if cand_file is not None and are_alike(ref_file, cand_file):
            prints[name].append(_print_of(cand_file))
    reference.archive.keep(LABEL, lambda: prints)


def _print_of(file: Path) -> str:
    """Without the line ends, which a checkout may change, or the layout of JSON."""
    if file.stat().st_size > HEADER_BYTES:
        return file_digest(file)
    content = file.read_bytes().replace(b"\r\n", b"\n")
    if file.suffix == ".json":
        with suppress(ValueError, RecursionError):
            content = json.dumps(json.loads(content), sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:24]
