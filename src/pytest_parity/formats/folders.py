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
from .checkpoint import Beside, Checkpoint, Entry, Unread, digest_of, reading, why_unread
from .companions import purpose_of
from .files import LFS_POINTER, read_file, shards_of
from .foreign import foreign
from .json_values import read_json
from .limits import FILES, Damaged
from .listing import READABLE, UNREADABLE, Listing, sort_files
from .nested import MODELS, Ambiguous
from .onnx import read_onnx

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
    if not listing.main and listing.unlisted_shards and not listing.further:
        index = ".metadata" if listing.unlisted_shards[0].endswith(".distcp") else ".index.json"
        raise UsageError(
            f"cannot read {folder.label}: it holds shards, but their {index} is missing"
        )
    reader = _Reader(folder, listing, resources)
    whole = Checkpoint(folder.label, "", {})
    read: dict[str, Checkpoint] = {}
    if listing.main:
        main = read[listing.main] = reader.read(listing.main, key)
        whole.key = main.key
        _join(whole, main, listing.main)
    failures = dict.fromkeys(listing.unlisted_shards, _UNLISTED)
    for path, prefix in listing.further.items():
        if named_by(path, ignore) or named_by(prefix, ignore):
            whole.ignored[path] = prefix
        elif path.endswith(UNREADABLE):
            failures[path] = foreign([path]) or "its format is not supported"
        elif not path.endswith(READABLE) and not listing.shards[path] and reader.is_text(path):
            listing.no_weights.append(path)
        else:
            try:
                part = read[path] = reader.read_all(path, None if listing.main else key)
            except UsageError as error:
                failures[path] = why_unread(error)
                continue
            if (first := read.get(listing.possible_copies.get(path, ""))) and _is_copy(part, first):
                listing.second_formats.append(path)
            else:
                _join(whole, _prefixed(part, prefix, path), path)
    whole.unread += [Unread(path, why, reader.digest(path)) for path, why in failures.items()]
    if not whole.entries and not whole.ignored:
        if named := foreign(folder.paths):
            raise UsageError(f"cannot read {folder.label}: it holds no checkpoint to read; {named}")
        cause = f"; {whole.unread[0].name}: {whole.unread[0].why}" if whole.unread else ""
        suffixes = cause or f" ({', '.join(READABLE)})"
        raise UsageError(f"cannot read {folder.label}: it holds no checkpoint{suffixes}")
    _read_configs(folder, whole, reader)
    whole.beside = Beside(tuple(listing.no_weights), folder.fetch, folder.is_listed)
    if whole.settings:  # it is a model's folder, so its other files are compared
        listing.no_weights[:] = [path for path in listing.no_weights if purpose_of(path) == "paper"]
    whole.skipped += tuple(_notes(listing))
    if not folder.is_listed:
        whole.skipped += (_NO_LIST,)
    return whole


def _read_configs(folder: Folder, whole: Checkpoint, reader: _Reader) -> None:
    for path in (path for path in folder.paths if path.rpartition("/")[2] in _CONFIGS):
        try:
            content = read_json(folder.fetch(path).read_bytes())
        except (OSError, Damaged) as error:
            whole.unread.append(Unread(path, f"it is not JSON ({error})", reader.digest(path)))
        else:
            whole.settings[path] = content if isinstance(content, dict) else {}


def _shards(folder: Folder, name: str) -> Iterable[str]:
    if name.endswith(".onnx") and not folder.on_disk:  # it may be an export that is never needed
        return ()
    with suppress(UsageError), reading(path := folder.fetch(name)):
        if path.is_file() and name.endswith(".onnx"):
            return [os.path.relpath(data, path.parent) for data in read_onnx(path).data_files]
        if path.is_file():
            return shards_of(path)
    return ()  # it fails again, and is reported, if it is read


@dataclass(frozen=True)
class _Reader:
    folder: Folder
    listing: Listing
    resources: ExitStack

    def read(self, path: str, key: str | None) -> Checkpoint:
        with reading(file := self._fetch(path)):
            return read_file(file, key, self.resources)

    def read_all(self, path: str, key: str | None) -> Checkpoint:
        """No key can choose among the state dicts of a further file, so each is compared."""
        with reading(file := self._fetch(path)):
            try:
                return read_file(file, key, self.resources)
            except Ambiguous:
                return read_file(file, MODELS, self.resources)

    def is_text(self, path: str) -> bool:
        if not (file := self.folder.fetch(path)).is_file():
            return False
        with reading(file), file.open("rb") as opened:
            head = opened.read(4096)
        printable = head.decode(errors="replace").rstrip("\ufffd").split()  # it may end mid-letter
        text = "".join(printable)
        return text.isprintable() and "\ufffd" not in text and not head.startswith(LFS_POINTER)

    def digest(self, path: str) -> Callable[[], str]:
        def of(name: str) -> str:
            file = self.folder.fetch(name)
            if not file.is_file():
                raise UsageError(f"cannot read {file}: it is missing or not a regular file")
            return digest_of(file)

        return lambda: " ".join(map(of, (path, *self.listing.shards[path])))

    def _fetch(self, path: str) -> Path:
        for shard in self.listing.shards[path]:
            self.folder.fetch(shard)
        return self.folder.fetch(path)


def _join(whole: Checkpoint, part: Checkpoint, path: str) -> None:
    with reading(Path(part.label)):
        whole.absorb(part)
    whole.format = whole.format or part.format
    whole.files[path] = len(part.entries)


def _prefixed(part: Checkpoint, prefix: str, path: str) -> Checkpoint:
    def moved(entry: Entry) -> Entry:
        return replace(entry, name=prefix + entry.name, file=path)

    return replace(
        part,
        entries={prefix + name: moved(entry) for name, entry in part.entries.items()},
        constants=[
            replace(each, entry=moved(each.entry), places=tuple((prefix, p) for p in each.places))
            for each in part.constants
        ],
        unread=[replace(each, name=prefix + each.name) for each in part.unread],
        skipped=tuple(prefix + name for name in part.skipped),
        outlines={prefix + name: nodes for name, nodes in part.outlines.items()},
    )


def _is_copy(part: Checkpoint, first: Checkpoint) -> bool:
    def equal(one: Entry, other: Entry) -> bool:
        if one.shape != other.shape:
            return False
        a, b = one.spans(), other.spans()
        spans = ((start, min(start + SPAN, one.size)) for start in range(0, one.size, SPAN))
        return all(np.array_equal(a(*span), b(*span)) for span in spans)

    shapes = ({name: e.shape for name, e in each.entries.items()} for each in (part, first))
    names = same_names(*shapes)
    # A tied weight may be saved once in one format, and twice in the other.
    tied = {part.entries[name].storage for name in names} - {None}
    rest = [entry for name, entry in part.entries.items() if name not in names]
    if part.unread or not names or any(entry.storage not in tied for entry in rest):
        return False
    return all(equal(part.entries[name], first.entries[other]) for name, other in names.items())


def _notes(listing: Listing) -> list[str]:
    configs = sorted(listing.no_weights, key=lambda path: (path != "config.json", "/" in path))
    kinds = (
        (listing.training, "training state", 4),
        (listing.second_formats, "taken for the same weights in another format", 4),
        (configs, "no weights", 1),
    )
    return [f"{listed(paths, most)} ({kind})" for paths, kind, most in kinds if paths]
