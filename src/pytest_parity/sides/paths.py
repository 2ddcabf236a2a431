"""The spec for a bare path or hub name, which may run no code and unpickle nothing."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..backends import loaders
from ..backends.loaders import untrusted_pickle
from ..errors import UsageError
from ..formats.distributed import SHARD
from ..formats.folders import Folder, local_folder
from ..formats.foreign import foreign
from ..formats.hub import hub_folder
from ..formats.hub_names import is_hub_name
from ..formats.runtimes import other_runtime
from .specs import Spec

# A single letter before the colon is a drive of Windows.
SCHEME = re.compile(r"\w{2,}:")


def spec_for(text: str, python: str | None, options: dict[str, Any]) -> Spec:
    """`text` is a file, a folder, a name on the hub, or a spec already."""
    path = Path(os.path.expanduser(text))
    folder = _listed(text, path)
    claimed = _claimed(folder) if folder else None
    if not claimed:
        _refuse_other_runtimes(text, path, folder)
    scheme: str | None
    if claimed:
        scheme, text = claimed
    elif os.path.isdir(path):
        file_name = _sole_model_in(path)
        if file_name:
            return spec_for(os.path.join(text, file_name), python, options)
        scheme = _scheme_of_folder(path)
    elif os.path.exists(path):
        scheme = _scheme_of_file(path)
    elif SCHEME.match(text):
        return Spec.parse(text, python, options)
    elif is_hub_name(text, path):
        scheme = _scheme_of_the_hub()
    else:
        raise UsageError(f"there is no file or folder {text}; check the path")
    if scheme is None:
        raise UsageError(_why_it_cannot_run(text, path))
    safe_options = _safe_options(scheme, text, path)
    return Spec.parse(f"{scheme}:{text}", python, {**safe_options, **options})


def _claimed(folder: Folder) -> tuple[str, str] | None:
    """The scheme and the target, if a backend knows this folder as its own."""
    for name, scheme in loaders.schemes().items():
        if scheme.claim and (target := loaders.resolve(scheme.claim)(folder)):
            return name, target
    return None


def _refuse_other_runtimes(text: str, path: Path, folder: Folder | None) -> None:
    """Such a folder may have a config.json and a .bin file, and so look like transformers'."""
    recipe = None
    if os.path.isfile(path):
        recipe = other_runtime(str(path), None)
    elif folder and not any(map(_is_loadable, folder.paths)):
        recipe = other_runtime(os.path.expanduser(text), folder.paths)
    if recipe:
        raise UsageError(f"cannot run {text}: {recipe}")


def _is_loadable(name: str) -> bool:
    """Of a file in a folder. A .bin file may be another runtime's, unless it has torch's name."""
    is_checkpoint = name.endswith(".safetensors") or "pytorch_model" in name
    return is_checkpoint or _scheme_of_file(Path(name)) is not None


def _listed(text: str, path: Path) -> Folder | None:
    if os.path.isdir(path):
        return local_folder(path, text)
    if is_hub_name(text, path):
        with suppress(UsageError):  # its loader will say why it cannot be had
            return hub_folder(text)
    return None


def _scheme_of_folder(folder: Path) -> str | None:
    for name, scheme in loaders.schemes().items():
        if any((folder / marker).exists() for marker in scheme.markers):
            return name
    return None


def _scheme_of_file(file: Path) -> str | None:
    for name, scheme in loaders.schemes().items():
        if file.name.lower().endswith(scheme.suffixes):
            return name
    return None


def _scheme_of_the_hub() -> str | None:
    return next((name for name, scheme in loaders.schemes().items() if scheme.on_hub), None)


def _sole_model_in(folder: Path) -> str | None:
    """The name of the one file to load in the folder's place."""
    # A config alone does not count: an exporter leaves one beside its file, without its weights.
    has_config = _scheme_of_folder(folder) is not None
    if has_config and (_holds(folder, ".safetensors") or _holds(folder, ".bin")):
        return None
    models = [path for path in folder.iterdir() if _scheme_of_file(path) and path.is_file()]
    return models[0].name if len(models) == 1 else None


def _holds(folder: Path, suffix: str) -> bool:
    return any(folder.glob(f"*{suffix}"))


def _why_it_cannot_run(text: str, path: Path) -> str:
    file_names = os.listdir(path) if path.is_dir() else [path.name]
    foreign_format = foreign(file_names)
    if foreign_format:
        return f"cannot run {text}: {foreign_format}"
    if _holds(path, SHARD):
        return (
            f"{text} is a distributed checkpoint of torch's, with no code to run; load it into its "
            "model and name that as py:MODULE:FUNCTION, or compare the weights with `parity diff`"
        )
    schemes = ", ".join(f"{name}:" for name in loaders.schemes())
    return (
        f"{text} is no model that can be run; name a folder with a config.json, an .onnx or "
        f".keras file, or a spec that starts with {schemes} "
        "(`parity diff` compares files of weights)"
    )


def _safe_options(scheme: str, text: str, path: Path) -> Mapping[str, Any]:
    """Those with which the loader runs no code. Raises if it cannot do without a pickle."""
    options = loaders.schemes()[scheme].safely
    has_only_pickles = _holds(path, ".bin") and not _holds(path, ".safetensors")
    if options is None or has_only_pickles:
        raise untrusted_pickle(text, f"{scheme}:{text}")
    return options
