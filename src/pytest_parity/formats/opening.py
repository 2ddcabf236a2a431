"""Opens a checkpoint, wherever it lies and whatever its format."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from .checkpoint import Checkpoint, reading
from .files import read_file
from .folders import read_folder
from .limits import Damaged
from .locate import locate


def open_checkpoint(
    source: str | os.PathLike[str], key: str | None = None, ignore: Sequence[str] = ()
) -> Checkpoint:
    """Opens a file, a model folder or a hub name.

    `key` picks a nested state dict. A folder's further files are not opened if `ignore` names them.
    """
    found = locate(source)
    with ExitStack() as resources:
        if isinstance(found, Path):
            with reading(found):
                checkpoint = read_file(found, key, resources)
                if not checkpoint.entries:
                    unread = (f" that can be read; {e.name}: {e.why}" for e in checkpoint.unread)
                    raise Damaged(f"it holds no tensors{next(unread, '')}")
        else:
            checkpoint = read_folder(found, key, ignore, resources)
        checkpoint.label = os.fspath(source)
        checkpoint.resources = resources.pop_all()
    return checkpoint
