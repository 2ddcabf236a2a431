"""Reads every checkpoint in a model folder as one, and accounts for each of its other files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ..core.names import named_by, same_names
from ..core.spans import SPAN
from ..errors import UsageError
from ..phrases import listed
from .checkpoint import Beside, Checkpoint, Constant, Entry, Unread, digest_of, reading, why_unread
from .companions import purpose_of
from .files import LFS_POINTER, read_file, shards_of
from .foreign import foreign
from .json_values import read_json
from .limits import FILES, Damaged
from .listing import READABLE, UNREADABLE, SortedFiles, sort_files
from .onnx import read_onnx
from .state_dicts import MODELS, Ambiguous

_CONFIGS = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "scheduler_config.json",
)
_NO_LIST = "any file that is not in the cache (the hub gave no list of them)"
_UNLISTED = "it is a shard, but its .index.json is missing or does not list it"


@dataclass(frozen=True)
class Folder:
    """On disk or on a hub."""

    label: str
    paths: Sequence[str]
    fetch: Callable[[str], Path]
    on_disk: bool
    is_listed: bool = True  # or else `paths` are only those that are in the cache


def local_folder(root: Path, label: str) -> Folder:
    paths: list[str] = []

    def walk(folder: Path, above: tuple[Path, ...]) -> None:
        if (real := folder.resolve()) in above:  # a link back up
            return
        for name in os.listdir(folder):
            if not (path := folder / name).is_dir():
                paths.append(path.relative_to(root).as_posix())
            elif not name.startswith((".", "__pycache__", "__parity__")):
                walk(path, (*above, real))
            if len(paths) > FILES:
                raise Damaged(f"it holds over {FILES:,} files; name the model's own folder")

    with reading(root):
        walk(root, ())
    return Folder(label, paths, root.joinpath, on_disk=True)


def read_folder(
    folder: Folder, key: str | None, ignore: Sequence[str], resources: ExitStack
) -> Checkpoint:
    """`key` is for the main checkpoint, or for each if there is none."""
    listing = sort_files(folder.paths, partial(_shards, folder))
    _require_more_than_shards(folder, listing)
    reader = _FolderReader(folder, listing, resources)
    reader.add_checkpoints(key, ignore)
    _require_a_checkpoint(folder, reader.whole)
    reader.add_configs()
    _note_the_rest(folder, listing, reader.whole)
    return reader.whole


def _require_more_than_shards(folder: Folder, listing: SortedFiles) -> None:
    if listing.unlisted_shards and not listing.main and not listing.further:
        index = ".metadata" if listing.unlisted_shards[0].endswith(".distcp") else ".index.json"
        raise UsageError(
            f"cannot read {folder.label}: it holds shards, but their {index} is missing"
        )


def _require_a_checkpoint(folder: Folder, whole: Checkpoint) -> None:
    if whole.entries or whole.ignored:
        return
    problem = f"cannot read {folder.label}: it holds no checkpoint"
    if other_format := foreign(folder.paths):
        raise UsageError(f"{problem} to read; {other_format}")
    if whole.unread:
        raise UsageError(f"{problem}; {whole.unread[0].name}: {whole.unread[0].why}")
    raise UsageError(f"{problem} ({', '.join(READABLE)})")


def _note_the_rest(folder: Folder, listing: SortedFiles, whole: Checkpoint) -> None:
    """The files that were not read."""
    whole.beside = Beside(tuple(listing.no_weights), folder.fetch, folder.is_listed)
    uncompared = listing.no_weights
    if whole.settings:  # it is a model's folder, so its other files are compared
        uncompared = [path for path in uncompared if purpose_of(path) == "paper"]
    config_first = sorted(uncompared, key=lambda path: (path != "config.json", "/" in path))
    kinds = (
        (listing.training, "training state", 4),
        (listing.second_formats, "taken for the same weights in another format", 4),
        (config_first, "no weights", 1),
    )
    notes = [f"{listed(paths, most)} ({kind})" for paths, kind, most in kinds if paths]
    if not folder.is_listed:
        notes.append(_NO_LIST)
    whole.skipped += tuple(notes)


def _shards(folder: Folder, name: str) -> Iterable[str]:
    if name.endswith(".onnx") and not folder.on_disk:  # it may be an export that is never needed
        return ()
    with suppress(UsageError), reading(path := folder.fetch(name)):
        if path.is_file() and name.endswith(".onnx"):
            return [os.path.relpath(data, path.parent) for data in read_onnx(path).data_files]
        if path.is_file():
            return shards_of(path)
    return ()  # it fails again, and is reported, if it is read


class _FolderReader:
    """Adds the files of a folder to `whole`, one by one."""

    def __init__(self, folder: Folder, listing: SortedFiles, resources: ExitStack) -> None:
        self.folder, self.listing, self.resources = folder, listing, resources
        self.whole = Checkpoint(folder.label, "", {})
        self._parts: dict[str, Checkpoint] = {}  # by path
        self._failures = dict.fromkeys(listing.unlisted_shards, _UNLISTED)

    def add_checkpoints(self, key: str | None, ignore: Sequence[str]) -> None:
        further_key = key
        if self.listing.main:
            self._add_main(self.listing.main, key)
            further_key = None
        for path, prefix in self.listing.further.items():
            if named_by(path, ignore) or named_by(prefix, ignore):
                self.whole.ignored[path] = prefix
            elif path.endswith(UNREADABLE):
                self._failures[path] = foreign([path]) or "its format is not supported"
            elif self._is_text(path):
                self.listing.no_weights.append(path)
            else:
                self._add_further(path, prefix, further_key)
        for path, why in self._failures.items():
            self._add_unread(path, why)

    def add_configs(self) -> None:
        for path in self.folder.paths:
            if path.rpartition("/")[2] not in _CONFIGS:
                continue
            try:
                content = read_json(self.folder.fetch(path).read_bytes())
            except (OSError, Damaged) as error:
                self._add_unread(path, f"it is not JSON ({error})")
            else:
                self.whole.settings[path] = content if isinstance(content, dict) else {}

    def _add_main(self, path: str, key: str | None) -> None:
        with reading(file := self._fetch(path)):
            main = read_file(file, key, self.resources)
        self._parts[path] = main
        self.whole.key = main.key
        self._join(main, path)

    def _add_further(self, path: str, prefix: str, key: str | None) -> None:
        try:
            part = self._read_every_model(path, key)
        except UsageError as error:
            self._failures[path] = why_unread(error)
            return
        self._parts[path] = part
        original = self._parts.get(self.listing.possible_copies.get(path, ""))
        if original and _is_copy(part, original):
            self.listing.second_formats.append(path)
        else:
            self._join(_prefixed(part, prefix, path), path)

    def _add_unread(self, path: str, why: str) -> None:
        self.whole.unread.append(Unread(path, why, partial(self._digest, path)))

    def _join(self, part: Checkpoint, path: str) -> None:
        with reading(Path(part.label)):
            self.whole.absorb(part)
        self.whole.format = self.whole.format or part.format
        self.whole.files[path] = len(part.entries)

    def _read_every_model(self, path: str, key: str | None) -> Checkpoint:
        """No key can choose among the state dicts of a further file, so each is compared."""
        with reading(file := self._fetch(path)):
            try:
                return read_file(file, key, self.resources)
            except Ambiguous:
                return read_file(file, MODELS, self.resources)

    def _is_text(self, path: str) -> bool:
        """Of a file whose name does not say what it is."""
        if path.endswith(READABLE) or self.listing.shards[path]:
            return False
        file = self.folder.fetch(path)
        if not file.is_file():
            return False
        with reading(file), file.open("rb") as opened:
            head = opened.read(4096)
        decoded = head.decode(errors="replace").rstrip("\ufffd")  # it may end mid-letter
        text = "".join(decoded.split())
        return text.isprintable() and "\ufffd" not in text and not head.startswith(LFS_POINTER)

    def _digest(self, path: str) -> str:
        """Of the file and of its shards."""
        digests = []
        for name in (path, *self.listing.shards[path]):
            file = self.folder.fetch(name)
            if not file.is_file():
                raise UsageError(f"cannot read {file}: it is missing or not a regular file")
            digests.append(digest_of(file))
        return " ".join(digests)

    def _fetch(self, path: str) -> Path:
        for shard in self.listing.shards[path]:
            self.folder.fetch(shard)
        return self.folder.fetch(path)


def _prefixed(part: Checkpoint, prefix: str, path: str) -> Checkpoint:
    def moved(entry: Entry) -> Entry:
        return replace(entry, name=prefix + entry.name, file=path)

    def moved_constant(constant: Constant) -> Constant:
        places = tuple((prefix, place) for place in constant.places)
        return replace(constant, entry=moved(constant.entry), places=places)

    return replace(
        part,
        entries={prefix + name: moved(entry) for name, entry in part.entries.items()},
        constants=list(map(moved_constant, part.constants)),
        unread=[replace(unread, name=prefix + unread.name) for unread in part.unread],
        skipped=tuple(prefix + name for name in part.skipped),
        outlines={prefix + name: nodes for name, nodes in part.outlines.items()},
    )


def _is_copy(part: Checkpoint, original: Checkpoint) -> bool:
    names = same_names(_shapes(part), _shapes(original))
    if part.unread or not names:
        return False
    # A tied weight may be saved once in one format, and twice in the other.
    storages = {part.entries[name].storage for name in names} - {None}
    unmatched = [entry for name, entry in part.entries.items() if name not in names]
    if any(entry.storage not in storages for entry in unmatched):
        return False
    return all(_are_equal(part.entries[name], original.entries[names[name]]) for name in names)


def _shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    return {name: entry.shape for name, entry in checkpoint.entries.items()}


def _are_equal(first: Entry, second: Entry) -> bool:
    if first.shape != second.shape:
        return False
    read_first, read_second = first.spans(), second.spans()
    for start in range(0, first.size, SPAN):
        stop = min(start + SPAN, first.size)
        if not np.array_equal(read_first(start, stop), read_second(start, stop)):
            return False
    return True
