"""The files on both sides of `parity convert`: how the source's names differ, and saving."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..backends import conventions
from ..errors import UsageError
from ..formats.listing import READABLE, UNREADABLE
from ..formats.opening import open_checkpoint
from ..runners.proxy import remote_function
from ..weights.live import Live
from ..weights.mapping import WeightMap
from ..weights.matching import match
from ..weights.terms import Term, assembled
from .script import terms_of
from .standalone import write_safetensors


def in_the_file(source: Live, path: str) -> tuple[dict[str, Term], list[str]]:
    """Each weight that its loader has renamed or cut out, as a term of the file's, and its keys."""
    with open_checkpoint(path) as file:
        stored = {name: Term.read(name, entry.shape) for name, entry in file.entries.items()}
        moved = [
            source.entry(w)
            for name, w in source.weights.items()
            if name not in stored and w.persistent
        ]
        spare = [entry for name, entry in file.entries.items() if name not in source.weights]
        views: dict[str, dict[Term, Term]] = defaultdict(dict)
        for pair in match(moved, spare, unstack=False).pairs if moved and spare else ():
            own: Any = Term.read(pair.left.name, source.weights[pair.left.name].shape)
            theirs: Any = stored.get(pair.right.name)
            with suppress(
                TypeError, ValueError, AttributeError
            ):  # a view that a term cannot follow
                ends: Any = [
                    e.view(t) if e.part or e.base else t
                    for e, t in ((pair.left, own), (pair.right, theirs))
                ]
                if not pair.computed and all(isinstance(each, Term) for each in ends):
                    views[pair.left.name][ends[0]] = ends[1]
    terms = {name: assembled(pieces) for name, pieces in views.items()}
    return {name: term for name, term in terms.items() if term is not None}, list(stored)


def require_new(folder: Path) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"--out: {folder} is there already; name a new folder, or an empty one")


def save(found: WeightMap, keys: Mapping[str, str], folder: Path, beside: Path | None) -> None:
    """The folder appears whole or not at all. Files `beside` the target's config come too."""
    target = found.target
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as scratch:
        (draft := Path(scratch, "model")).mkdir()
        for file in sorted(beside.iterdir()) if beside else ():
            weights = file.name.endswith((*READABLE, *UNREADABLE, ".index.json"))
            if file.is_file() and not weights:
                shutil.copyfile(file, draft / file.name)
        write = remote_function(f"py:{conventions.__name__}:save", target.model.native)
        if write(target.model.native, str(draft.absolute())):
            names = {
                key: keys[key] for key, term in terms_of(found, keys).items() if term is not None
            }
            tensors = ((k, target.values(n), target.weights[n].dtype) for k, n in names.items())
            write_safetensors(str(draft / "model.safetensors"), tensors)
        try:
            draft.rename(folder)  # which fails unless that is absent or empty
        except OSError as error:
            raise UsageError(
                f"--out: cannot write {folder} ({error.strerror}); choose another"
            ) from None
