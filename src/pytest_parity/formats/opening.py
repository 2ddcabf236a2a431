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
_SCHEMES = ("hf", "fairseq", "keras", "onnx", "mlx", "gguf")


def open_checkpoint(
    source: str | os.PathLike[str], key: str | None = None, ignore: Sequence[str] = ()
) -> Checkpoint:
    """Opens a file, a model folder or a hub name.

    `key` picks a nested state dict. A folder's further files are not opened if `ignore` names them.
    """
    location = locate(source)
    with ExitStack() as resources:
        if isinstance(location, Path):
            checkpoint = _read_one_file(location, key, resources)
        else:
            checkpoint = read_folder(location, key, ignore, resources)
        checkpoint.label = os.fspath(source)
        checkpoint.resources = resources.pop_all()
    return checkpoint


def _read_one_file(path: Path, key: str | None, resources: ExitStack) -> Checkpoint:
    with reading(path):
        checkpoint = read_file(path, key, resources)
        if checkpoint.entries:
            return checkpoint
        if not checkpoint.unread:
            raise Damaged("it holds no tensors")
        first = checkpoint.unread[0]
        raise Damaged(f"it holds no tensors that can be read; {first.name}: {first.why}")


def locate(source: str | os.PathLike[str]) -> Path | Folder:
    text = os.fspath(source)
    scheme, _, target = text.partition(":")
    if scheme in _SCHEMES and target and not os.path.exists(text):
        text = target
    path = Path(os.path.expanduser(text))
    if os.path.isdir(path):
        return local_folder(path, text)
    if os.path.exists(path):
        return path
    is_hub_name = scheme == "hf" or (isinstance(source, str) and _looks_like_hub_name(text))
    if is_hub_name and not text.endswith(READABLE):
        return hub_folder(text)
    raise UsageError(f"cannot read {text}: there is no such file or folder")


def _looks_like_hub_name(text: str) -> bool:
    """Such as `owner/name`, unless there is a folder `owner`."""
    return bool(_HUB_NAME.fullmatch(text)) and not Path(text).parent.exists()
