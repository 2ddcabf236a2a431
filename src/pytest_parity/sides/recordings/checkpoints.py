"""Digests of the files that a reference is made from, for those that are at hand."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.trees import leaves
from ..specs import Spec
from .checkpoint_files import (
    INDEXES,
    CheckpointFile,
    files_behind,
    files_in,
    files_of_folder_or_prefix,
    hub_snapshot,
    is_data,
    is_only_dots,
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

# The digest of each file, by its label.
FileDigests = dict[str, str]


@dataclass(frozen=True)
class CheckpointSource:
    """What the spec or one option names. Its labels are the same in every checkout."""

    label: str
    files: dict[str, Path]  # by label
    is_listing: bool = False  # a folder or a prefix, where a new file may be the one that loads
    too_large: bool = False  # to list, so `files` is empty

    @property
    def joint_label(self) -> str:
        """That of the one digest for all its files, if there are too many for one each."""
        return f"{self.label} (one of its files)"

    def digests(self) -> FileDigests:
        if len(self.files) <= MAX_LABELS:
            return self._digests_of(self.files)
        # The joint digest leaves out what looks like data, so settings get digests of their own.
        settings = [label for label in self.files if label.endswith(INDEXES)]
        if len(settings) > MAX_LABELS:  # then they are the data
            settings = []
        return {self.joint_label: self._joint_digest(), **self._digests_of(settings)}

    def changed(self, recorded: FileDigests) -> list[str]:
        """The labels of the files that are at hand with other contents."""
        now = self._digests_of(label for label in self.files if label in recorded)
        changed = [label for label in now if now[label] != recorded[label]]
        has_joint_digest = self.joint_label in recorded and bool(self._labels_of_the_model())
        if has_joint_digest and self._joint_digest() != recorded[self.joint_label]:
            changed.append(self.joint_label)
        return changed

    def replaced(self, recorded: FileDigests) -> list[str]:
        """New files that may be weights, and steps that are gone while another is there."""
        if self.joint_label in recorded:  # that digest shows these too
            return []
        labels_before = [label for label in recorded if self._owns(label)]
        return self._new_weights(recorded, labels_before) + self._lost_steps(labels_before)

    def _new_weights(self, recorded: FileDigests, labels_before: list[str]) -> list[str]:
        """A file may be known for weights by its ending, or as ck/2/state is beside ck/1/state."""
        series_before = _series_among(labels_before)
        new = [label for label in self.files if label not in recorded]
        weights = [label for label in new if _series(label) in series_before or is_weights(label)]
        return list(self._digests_of(weights))

    def _lost_steps(self, labels_before: list[str]) -> list[str]:
        """With no step left at all, the checkpoint is only not at hand."""
        series_now = _series_among(self.files)
        gone = [label for label in labels_before if label not in self.files]
        return [label for label in gone if _series(label) in series_now]

    def _owns(self, label: str) -> bool:
        if not label.startswith(self.label):
            return False
        rest = label.removeprefix(self.label)
        # The files of ckpt-10 are not those of ckpt-1.
        lengthens_a_number = self.label[-1:].isdecimal() and rest[:1].isdecimal()
        return not lengthens_a_number

    def _digests_of(self, labels: Iterable[str]) -> FileDigests:
        """Without the files whose contents are unknown."""
        digests = {label: _content_digest(self.files[label]) for label in labels}
        return {label: value for label, value in digests.items() if value is not None}

    def _labels_of_the_model(self) -> list[str]:
        return [label for label in self.files if not is_data(label)]

    def _joint_digest(self) -> str:
        labels = self._labels_of_the_model()
        return digest({label: _content_digest(self.files[label]) for label in labels})


def describe_checkpoint(spec: Spec, root: Path) -> tuple[dict[str, Any], list[str]]:
    """The manifest's keys for it, and notes on what could not be digested."""
    digests: FileDigests = {}
    listings = []
    notes = []
    for source in _sources(spec, root):
        digests.update(source.digests())
        if source.is_listing:
            listings.append(source.label)
        if source.too_large:
            notes.append(
                f"{source.label} holds over {MAX_FILES:,} files, so a change in it will not make "
                "the recording stale; name the checkpoint's own folder"
            )
    return {"checkpoint": digests, "listed": listings}, notes


def changed_files(spec: Spec, root: Path, manifest: dict[str, Any]) -> list[str]:
    """Those with other contents than were recorded, and new ones that may load in their place."""
    recorded = manifest["checkpoint"]
    changed = []
    for source in _sources(spec, root):
        changed += source.changed(recorded)
        # A file counts as new only if all were listed then, which early recordings did not do.
        was_listed = source.label in manifest.get("listed", ())
        if was_listed and source.too_large:
            changed.append(source.label)
        elif spec.kind.on_hub and source.label == portable(spec.target, root):
            changed += _new_for_transformers(spec, root, source, recorded)
        elif was_listed:
            changed += source.replaced(recorded)
    return changed


def _new_for_transformers(
    spec: Spec, root: Path, source: CheckpointSource, recorded: FileDigests
) -> list[str]:
    """The files that transformers would load now, and that were not there when recording."""
    # Not for a hub name: which format of the same weights is cached differs between machines.
    is_folder = os.path.isdir(root / os.path.expanduser(spec.target))
    if not is_folder or source.joint_label in recorded:
        return []
    subfolder = spec.options.get("subfolder")
    folder = f"{source.label}/{subfolder}" if subfolder else source.label
    fetched = [label for label, path in source.files.items() if not is_lfs_pointer(path)]
    loaded = _loaded_by_transformers(fetched, folder)
    return [label for label in loaded if label not in recorded]


def _loaded_by_transformers(labels: list[str], folder: str) -> list[str]:
    def matching(pattern: str) -> list[str]:
        return fnmatch.filter(labels, f"{glob.escape(folder)}/{pattern}")

    adapters = matching(HF_ADAPTER)
    for pattern in HF_WEIGHTS:
        weights = matching(pattern)
        if weights:
            return weights + adapters
    return adapters


def _sources(spec: Spec, root: Path) -> Iterator[CheckpointSource]:
    for text in _possible_paths(spec):
        path = root / os.path.expanduser(text)
        label = portable(text, root)
        if text == spec.target and spec.kind.on_hub and not os.path.isdir(path):
            yield _source_on_the_hub(label, spec)
        elif os.path.isfile(path):
            files = _first_files([CheckpointFile("", path), *files_behind(path, root)])
            yield CheckpointSource(label, _by_label(label, files))
        else:
            yield _source_of_many(label, path, root)


def _possible_paths(spec: Spec) -> list[str]:
    """Each text among the options may be a path, and so may the target."""
    options = dict(spec.options)
    options.pop("cache_dir", None)  # the hub's cache holds other models too
    values = leaves(options).values()
    texts = [os.fspath(value) for value in values if isinstance(value, (str, os.PathLike))]
    if spec.kind.is_path:
        texts.append(spec.target)
    return [text for text in dict.fromkeys(texts) if _may_name_a_checkpoint(text)]


def _may_name_a_checkpoint(text: str) -> bool:
    return not is_only_dots(text) and len(text) <= MAX_PATH and "\0" not in text


def _source_on_the_hub(label: str, spec: Spec) -> CheckpointSource:
    snapshot = hub_snapshot(spec)
    if snapshot is None:
        return CheckpointSource(label, {})
    return CheckpointSource(label, _by_label(label, _first_files(files_in(snapshot))))


def _source_of_many(label: str, path: Path, root: Path) -> CheckpointSource:
    """A folder, a prefix or a glob. A text that is no path at all gives a source with no files."""
    files = _first_files(files_of_folder_or_prefix(path, root))
    if len(files) > MAX_FILES:
        return CheckpointSource(label, {}, too_large=True)
    by_label = _by_label(label, files)
    return CheckpointSource(label, by_label, is_listing=os.path.isdir(path) or bool(by_label))


def _first_files(files: Iterable[CheckpointFile]) -> list[CheckpointFile]:
    """At most one more than `MAX_FILES`, which shows that there are too many."""
    return list(itertools.islice(files, MAX_FILES + 1))


def _by_label(label: str, files: list[CheckpointFile]) -> dict[str, Path]:
    of_the_model = [file for file in files if not file.label_end.endswith(PROSE)]
    return {label + file.label_end: file.path for file in sorted(of_the_model)}


def is_lfs_pointer(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(LFS_POINTER)) == LFS_POINTER


def _content_digest(path: Path) -> str | None:
    """A pointer gives the SHA-256 of the file that it stands for, or None if it has none."""
    if not is_lfs_pointer(path):
        return file_digest(path)
    with open(path, "rb") as file:
        oid = re.search(rb"oid sha256:([0-9a-f]{24})", file.read(1024))
    return oid[1].decode() if oid else None


def _series(label: str) -> str:
    """The same for every step of one checkpoint."""
    return re.sub(r"\d+", "#", label)


def _series_among(labels: Iterable[str]) -> set[str]:
    return {_series(label) for label in labels if not is_data(label)}
