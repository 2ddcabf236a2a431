"""The configs in a saved Keras model, read without Keras."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

from ...formats.archives import open_zip
from ...formats.hdf5_heaps import open_hdf5
from ...formats.json_values import read_json
from ...formats.limits import check_header

_CONFIG = "config.json"


def saved_configs(path: Path, *, compiled: bool) -> list[Any]:
    """All that Keras may build objects from. Those of training count only if it is `compiled`."""
    import h5py

    # A file can be of both formats at once, and the releases differ in which they try first.
    configs = []
    if zipfile.is_zipfile(path):
        configs += _in_archive(path, compiled)
    if h5py.is_hdf5(path):
        configs += _in_hdf5(path, compiled)
    return configs


def _in_archive(path: Path, compiled: bool) -> list[Any]:
    with open_zip(path) as archive:
        if _CONFIG not in archive.namelist():
            return []
        check_header(archive.getinfo(_CONFIG).file_size)
        config = read_json(archive.read(_CONFIG))
    if not compiled:
        config.pop("compile_config", None)
    return [config]


def _in_hdf5(path: Path, compiled: bool) -> list[Any]:
    keys = ["model_config", "training_config"] if compiled else ["model_config"]
    with path.open("rb") as source, open_hdf5(source) as file:
        file.visititems(_read_attributes)
        attributes = dict(file.attrs)
    texts = [attributes[key] for key in keys if key in attributes]
    return [read_json(text.encode() if isinstance(text, str) else text) for text in texts]


def _read_attributes(name: str, node: Any) -> None:
    """A damaged one raises here, where Keras would hang on it."""
    list(node.attrs.values())
