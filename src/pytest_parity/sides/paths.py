"""The spec for a bare path or hub name, which may run no code and unpickle nothing."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from ..backends import loaders
from ..errors import UsageError
from ..formats.distributed import SHARD
from ..formats.foreign import foreign
from ..formats.listing import READABLE
from .specs import Spec


def spec_for(text: str, python: str | None, options: dict[str, Any]) -> Spec:
    schemes, path = loaders.schemes(), Path(os.path.expanduser(text))
    if os.path.isdir(path):
        fits = [n for n, each in schemes.items() if any((path / m).exists() for m in each.markers)]
        if file := _sole_model_in(path, bool(fits)):
            return spec_for(os.path.join(text, file), python, options)
    elif os.path.exists(path):
        fits = [n for n, each in schemes.items() if path.name.lower().endswith(each.suffixes)]
    elif re.match(r"\w{2,}:", text):
        return Spec.parse(text, python, options)
    elif re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text) and not _is_like_a_path(path):
        fits = [name for name, each in schemes.items() if each.on_hub]
    else:
        raise UsageError(f"there is no file or folder {text}; check the path")
    if not fits and (named := foreign(os.listdir(path) if path.is_dir() else [path.name])):
        raise UsageError(f"cannot run {text}: {named}")
    if not fits and any(path.glob(f"*{SHARD}")):
        raise UsageError(
            f"{text} is a distributed checkpoint of torch's, with no code to run; load it into its "
            "model and name that as py:MODULE:FUNCTION, or compare the weights with `parity diff`"
        )
    if not fits:
        raise UsageError(
            f"{text} is no model that can be run; name a folder with a config.json, an .onnx or "
            f".keras file, or a spec that starts with {', '.join(f'{n}:' for n in schemes)} "
            "(`parity diff` compares files of weights)"
        )
    safely = schemes[fits[0]].safely
    if safely is None or (any(path.glob("*.bin")) and not any(path.glob("*.safetensors"))):
        raise UsageError(
            f"{text} is loaded by unpickling, which may run code from it; if you trust it, write "
            f"{fits[0]}:{text}"
        )
    return Spec.parse(f"{fits[0]}:{text}", python, {**safely, **options})


def _sole_model_in(folder: Path, has_config: bool) -> str | None:
    """An exporter leaves a config beside its file, with none of the weights that it is for."""
    if has_config and any(any(folder.glob(f"*{end}")) for end in (".safetensors", ".bin")):
        return None
    ends = tuple(end for scheme in loaders.schemes().values() for end in scheme.suffixes)
    files = [e.name for e in folder.iterdir() if e.name.lower().endswith(ends) and e.is_file()]
    return files[0] if len(files) == 1 else None


def _is_like_a_path(path: Path) -> bool:
    return path.name.endswith((*READABLE, ".json")) or (
        len(path.parts) > 1 and path.parent.is_dir()
    )
