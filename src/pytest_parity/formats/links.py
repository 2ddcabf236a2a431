"""The files that a model names, such as its shards, must not lead out of its folder."""

from __future__ import annotations

import os
from pathlib import Path

from .limits import Damaged


def file_beside(model: Path, name: str, role: str) -> Path:
    """The file that `model` names, which need not exist. `role` is what a refusal calls it."""
    if os.path.isabs(name) or os.pardir in Path(name).parts:
        raise Damaged(
            f"its {role} {name!r} lies outside its folder; save the model again with that beside it"
        )
    file = model.parent / name
    target = _real(file)
    if not any(home == target or home in target.parents for home in _homes(model)):
        raise Damaged(
            f"its {role} {name!r} is a link to {target}, outside its folder; if you trust it, "
            "copy the folder with `cp -rL`, which puts the files in the place of the links"
        )
    return file


def _homes(model: Path) -> list[Path]:
    """The folders that count as the model's own."""
    folder = _real(model.parent)
    # Where the model's file is a link too, it could name anything beside its target directly.
    homes = [folder, _real(model).parent]
    for snapshots in folder.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and "--" in repository.name:  # models--owner--name
            # The hub's cache keeps a file with its repository, or in a store that all share.
            homes += [repository / "blobs", repository.parent / "blobs"]
    return homes


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` would raise on a loop of links
