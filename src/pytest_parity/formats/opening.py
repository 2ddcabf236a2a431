"""Opens a checkpoint, wherever it lies and whatever its format."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ..errors import UsageError
from .checkpoint import Checkpoint, reading
from .files import read_file
from .folders import Folder, local_folder, read_folder
from .hub import hub_folder
from .limits import Damaged
from .listing import READABLE

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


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


def locate(source: str | os.PathLike[str]) -> Path | Folder:
    text = os.fspath(source)
    prefix, _, rest = text.partition(":")
    if (
        prefix in ("hf", "fairseq", "keras", "onnx", "mlx", "gguf")
        and rest
        and not os.path.exists(text)
    ):
        text = rest
    path = Path(os.path.expanduser(text))
    if os.path.isdir(path):
        return local_folder(path, text)
    if os.path.exists(path):
        return path
    like_hub = isinstance(source, str) and _HUB_NAME.fullmatch(text) and not path.parent.exists()
    if (prefix == "hf" or like_hub) and not text.endswith(READABLE):
        return hub_folder(text)
    raise UsageError(f"cannot read {text}: there is no such file or folder")
