"""Members of zip files, which torch, numpy and Keras all use as containers."""

from __future__ import annotations

import io
import struct
import zipfile
from pathlib import Path

import numpy as np

from ..core.tensors import Array
from .checkpoint import Entry, reading
from .limits import AGAIN, EXPANSION, Damaged

# Before each member's bytes: a signature, and the lengths of the name and the extra field that
# follow this header.
_LOCAL_HEADER = struct.Struct("<4s22xHH")


def open_zip(source: Path | bytes) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(source if isinstance(source, Path) else io.BytesIO(source))
    except zipfile.BadZipFile:
        raise Damaged(
            "it is a zip archive that is cut short or damaged; copy or download it again"
        ) from None
    # Of several archives in a row zipfile sees only the last, which starts further into the file.
    start = min((member.header_offset for member in archive.infolist()), default=0)
    if start > 0:
        archive.close()
        raise Damaged("it is several archives in a row; save each to a file of its own")
    size = source.stat().st_size if isinstance(source, Path) else len(source)
    try:
        _check_members(archive.infolist(), size)
    except Damaged:
        archive.close()
        raise
    return archive


def _check_members(members: list[zipfile.ZipInfo], size: int) -> None:
    """Refuses sizes that the file cannot hold, since zipfile would allocate what is declared."""
    packed = 0  # of all together, since several may point at the same bytes
    for member in members:
        # zipfile unpacks bzip2 and LZMA with no bound, whatever size is declared.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Damaged(
                f"{member.filename!r} is compressed by another method than deflate; "
                "zip it again with the default one"
            )
        packed += member.compress_size
        expansion = EXPANSION if member.compress_type == zipfile.ZIP_DEFLATED else 1
        if packed > size or member.file_size > expansion * member.compress_size:
            raise Damaged(
                f"{member.filename!r} declares more bytes than the file can hold; {AGAIN}"
            )


def offset_of(path: Path, member: zipfile.ZipInfo) -> int | None:
    """Where the member's bytes lie in the file, or None if they are compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    with path.open("rb") as file:
        file.seek(member.header_offset)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    offset = member.header_offset + _LOCAL_HEADER.size + int(name_length) + int(extra_length)
    if magic != b"PK\x03\x04" or offset + member.file_size > path.stat().st_size:
        raise Damaged(f"its member {member.filename!r} is damaged; copy or download it again")
    return offset


def member_bytes(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> Entry:
    """A member that is no tensor, such as a vocabulary, as a tensor of its bytes."""

    def load() -> Array:
        with reading(path):
            return np.frombuffer(archive.read(member), np.uint8)

    return Entry(name, (member.file_size,), "uint8", load)
