"""From what a user names (a file, a folder, a hub name) to a file or a folder."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ..errors import UsageError
from .folders import Folder, local_folder
from .hub import hub_folder
from .listing import READABLE

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(source: str | os.PathLike[str]) -> Path | Folder:
    text = os.fspath(source)
    prefix, _, rest = text.partition(":")
    if prefix in ("hf", "fairseq", "keras", "onnx") and rest and not os.path.exists(text):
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
