"""Files of `torch.save`, in the zip and the legacy format, read without torch."""

from __future__ import annotations

import io
import mmap
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from .archives import member_bytes, offset_of
from .checkpoint import Checkpoint, Constant, Entry, Unread, by_name
from .dtypes import stored_as
from .limits import Damaged, check_header
from .nested import MODULE, read_tree
from .pickles import PERSISTENT, Pickled, read_pickle
from .state_dicts import WHOLE
from .torch_objects import TorchObjects
from .torch_tensors import Storage, storage_dtype

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# The members that the pickles account for, and those that hold code or versions.
_EXPECTED = re.compile(
    r"(data|constants|traced_inputs)(\.pkl|/.*)|code/.*|\..*|version|byteorder|.*/|"
)


def read_torch_zip(
    path: Path, archive: zipfile.ZipFile, pickle: str, key: str | None
) -> Checkpoint:
    root, objects = unpickle(path, archive, pickle)
    checkpoint = read_tree(root, key, objects, str(path), "torch")
    folder = pickle.removesuffix("data.pkl")
    if f"{folder}constants.pkl" in archive.namelist():
        checkpoint.add(_script_constants(path, archive, f"{folder}constants.pkl"))
    for member in archive.infolist():
        name = member.filename.removeprefix(folder)
        if not _EXPECTED.fullmatch(name):
            checkpoint.add([by_name(member_bytes(path, archive, member, name), MODULE)])
    return checkpoint


def _script_constants(
    path: Path, archive: zipfile.ZipFile, pickle: str
) -> Iterator[Entry | Constant | Unread]:
    """What TorchScript traced or froze. Any of these with several elements may be a weight."""
    root, objects = unpickle(path, archive, pickle)
    frozen = read_tree({"CONSTANTS": root}, WHOLE, objects, str(path), "torch")
    for entry in frozen.entries.values():
        yield entry if entry.size > 1 else by_name(entry, MODULE)
    yield from frozen.constants
    yield from frozen.unread


def unpickle(
    path: Path, archive: zipfile.ZipFile, pickle: str, *, in_memory: bool = False
) -> tuple[Any, TorchObjects]:
    """A pickle of the archive, and the way to its tensors."""
    byteorder = re.sub(r"[^/]*$", "byteorder", pickle, count=1)  # the member beside the pickle
    if byteorder in archive.namelist():
        with archive.open(byteorder) as order:
            if order.read(6) != b"little":
                raise Damaged("it was saved on a big-endian machine, which is not supported")
    check_header(archive.getinfo(pickle).file_size)

    def storage(name: str) -> Storage:
        member = archive.getinfo(f"{pickle.removesuffix('.pkl')}/{name}")
        offset = None if in_memory else offset_of(path, member)
        if offset is None:
            return member.file_size, lambda: archive.read(member)
        return member.file_size, offset

    return read_pickle(io.BytesIO(archive.read(pickle))), TorchObjects(path, storage)


def main_pickle(archive: zipfile.ZipFile) -> str | None:
    pickles = (name for name in archive.namelist() if name.rpartition("/")[2] == "data.pkl")
    return min(pickles, key=len, default=None)


def read_torch_legacy(path: Path, key: str | None) -> Checkpoint:
    # A mapped file's `read` stops at the end of the file, whatever length a pickle declares.
    with path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        file = cast(IO[bytes], mapped)
        if read_pickle(file) != _LEGACY_MAGIC:
            raise Damaged("it is a plain pickle, not a file of torch.save")
        _version, _system, root, order = (read_pickle(file) for _ in range(4))
        dtypes = _storage_dtypes(root)
        storages: dict[str, Storage] = {}
        position = file.tell()
        for name in order:
            count = int.from_bytes(mapped[position : position + 8], "little")
            size = count * stored_as(dtypes[name]).itemsize
            storages[name] = size, position + 8
            position += 8 + size
            if position > len(mapped):
                raise Damaged("it is cut short; copy or download it again")
        if position < len(mapped):
            raise Damaged("more follows its last tensor; save each object to a file of its own")
    return read_tree(root, key, TorchObjects(path, storages.__getitem__), str(path), "torch")


def _storage_dtypes(root: Any) -> dict[str, str]:
    """By the key of each storage that the pickle names."""
    dtypes = {}
    seen = set()
    pending = [root]
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, Pickled):
            if node.name == PERSISTENT and node.args[0] == "storage":
                dtypes[node.args[2]] = storage_dtype(node)
            pending += [node.args, node.state, node.items]
        elif isinstance(node, dict):
            pending += [*node, *node.values()]
        elif isinstance(node, (list, tuple)):
            pending += node
    return dtypes
