"""Digests of the files that a reference is made from, for those that are at hand."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.trees import leaves
from ..specs import Spec
from .checkpoint_files import (
    INDEXES,
    files_behind,
    files_in,
    files_matching,
    hub_snapshot,
    is_data,
    is_weights,
)
from .keys import MAX_PATH, digest, file_digest, portable

# What a checkout holds in place of a large file that was not fetched.
LFS_POINTER = b"version https://git-lfs"
# In a model's folder, these hold no part of the model.
PROSE = (".md", ".txt", ".pyc", ".png", ".jpg", ".log")
# Past so many files a folder has one digest for all, to keep the manifest small.
MAX_LABELS = 1000
# Listing more would take longer than the test.
MAX_FILES = 200_000
# In the order in which transformers prefers them. It applies an adapter on top of either.
HF_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
HF_ADAPTER = "adapter_model.*"


@dataclass(frozen=True)
class Source:
    """What the spec or one option names. Its labels are the same in every checkout."""

    label: str
    files: dict[str, Path]
    is_listing: bool = False
    """Whether it is a folder or a prefix, where a new file may be the one that loads."""
    too_large: bool = False

    @property
    def whole(self) -> str:
        return f"{self.label} (one of its files)"

    def digests(self) -> dict[str, str]:
        labels, found = list(self.files), {}
        if len(labels) > MAX_LABELS:
            found[self.whole] = self.whole_digest()
            labels = [label for label in labels if label.endswith(INDEXES)]
            labels = labels if len(labels) <= MAX_LABELS else []  # then they are the data
        return found | {label: each for label in labels if (each := _digest(self.files[label]))}

    def whole_digest(self) -> str:
        kept = (label for label in self.files if not is_data(label))
        return digest({label: _digest(self.files[label]) for label in kept})

    def changed(self, then: dict[str, str]) -> list[str]:
        known = (label for label in self.files if label in then)
        found = [label for label in known if _digest(self.files[label]) not in (None, then[label])]
        if self.whole in then and not all(map(is_data, self.files)):
            found += [self.whole] * (self.whole_digest() != then[self.whole])
        return found

    def replaced(self, then: dict[str, str]) -> list[str]:
        """New files that may be weights, and steps that are gone while another is there."""
        if self.whole in then:
            return []
        own = re.compile(re.escape(self.label) + r"(?!(?<=\d)\d)")  # ckpt-10 is not ckpt-1's
        before = [label for label in then if own.match(label)]
        new = [label for label in self.files if label not in then]
        gone = [label for label in before if label not in self.files]
        series_before, series_now = (
            {_series(label) for label in labels if not is_data(label)}
            for labels in (before, self.files)
        )
        found = [label for label in new if _series(label) in series_before or is_weights(label)]
        found = [label for label in found if _digest(self.files[label])]
        return found + [label for label in gone if _series(label) in series_now]


def describe_checkpoint(spec: Spec, root: Path) -> tuple[dict[str, Any], list[str]]:
    """The manifest's keys for it, and notes on what could not be digested."""
    sources = list(_sources(spec, root))
    keys = {
        "checkpoint": {label: each for s in sources for label, each in s.digests().items()},
        "listed": [source.label for source in sources if source.is_listing],
    }
    notes = [
        f"{source.label} holds over {MAX_FILES:,} files, so a change in it will not make the "
        "recording stale; name the checkpoint's own folder"
        for source in sources
        if source.too_large
    ]
    return keys, notes


def changed_files(spec: Spec, root: Path, manifest: dict[str, Any]) -> list[str]:
    """Those with other contents than were recorded, and new ones that may load in their place."""
    then, changed = manifest["checkpoint"], []
    for source in _sources(spec, root):
        changed += source.changed(then)
        if source.too_large and source.label in manifest.get("listed", ()):
            changed.append(source.label)
        elif spec.kind.on_hub and source.label == portable(spec.target, root):
            changed += _new_for_transformers(spec, root, source, then)
        elif source.label in manifest.get("listed", ()):  # early recordings listed less
            changed += source.replaced(then)
    return changed


def _new_for_transformers(
    spec: Spec, root: Path, source: Source, then: dict[str, str]
) -> list[str]:
    # Not for a hub name: which format of the same weights is cached differs between machines.
    if not os.path.isdir(root / os.path.expanduser(spec.target)) or source.whole in then:
        return []
    folder = glob.escape("/".join(filter(None, (source.label, spec.options.get("subfolder")))))
    now = [label for label, path in source.files.items() if not is_pointer(path)]
    formats = (fnmatch.filter(now, f"{folder}/{pattern}") for pattern in HF_WEIGHTS)
    loaded = next(filter(None, formats), []) + fnmatch.filter(now, f"{folder}/{HF_ADAPTER}")
    return [label for label in loaded if label not in then]


def _sources(spec: Spec, root: Path) -> Iterator[Source]:
    # The hub's cache holds other models too.
    options = leaves({k: v for k, v in spec.options.items() if k != "cache_dir"}).values()
    named = [os.fspath(each) for each in options if isinstance(each, (str, os.PathLike))]
    for text in dict.fromkeys(named + [spec.target] * spec.kind.is_path):
        if not text.strip("./") or len(text) > MAX_PATH or "\0" in text:
            continue
        path, label = root / os.path.expanduser(text), portable(text, root)
        if text == spec.target and spec.kind.on_hub and not os.path.isdir(path):
            snapshot = hub_snapshot(spec)
            yield Source(label, _labelled(label, files_in(snapshot)) if snapshot else {})
        elif os.path.isfile(path):
            yield Source(label, _labelled(label, iter([("", path), *files_behind(path, root)])))
        else:
            is_folder = os.path.isdir(path)
            files = _labelled(label, files_in(path) if is_folder else files_matching(path, root))
            if len(files) > MAX_FILES:
                yield Source(label, {}, too_large=True)
            else:
                yield Source(label, files, is_listing=is_folder or bool(files))


def _labelled(label: str, found: Iterator[tuple[str, Path]]) -> dict[str, Path]:
    files = sorted(itertools.islice(found, MAX_FILES + 1))
    too_many = len(files) > MAX_FILES
    return {label + inner: f for inner, f in files if too_many or not inner.endswith(PROSE)}


def is_pointer(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(LFS_POINTER)) == LFS_POINTER


def _digest(path: Path) -> str | None:
    """A pointer gives the SHA-256 of the file that it stands for."""
    if not is_pointer(path):
        return file_digest(path)
    with open(path, "rb") as file:
        oid = re.search(rb"oid sha256:([0-9a-f]{24})", file.read(1024))
    return oid[1].decode() if oid else None


def _series(label: str) -> str:
    """The same for every step of one checkpoint."""
    return re.sub(r"\d+", "#", label)
