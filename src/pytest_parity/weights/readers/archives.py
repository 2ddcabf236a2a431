"""Members of zip files, which torch, numpy and Keras all use as containers."""

from __future__ import annotations

import struct
import zipfile
from pathlib import Path

from .limits import EXPANSION, Damaged

_LOCAL_HEADER = struct.Struct("<4s22xHH")


def open_zip(path: Path) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise Damaged(
            "it is a zip archive that is cut short or damaged; copy or download it again"
        ) from None
    size = path.stat().st_size
    for member in archive.infolist():  # zipfile would allocate what a member declares
        if member.compress_size > size or member.file_size > EXPANSION * member.compress_size:
            archive.close()
            raise Damaged(f"{member.filename!r} declares more bytes than the file can hold")
    return archive


def offset_of(path: Path, member: zipfile.ZipInfo) -> int | None:
    """Where the member's bytes lie in the file, or None if they are compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    with path.open("rb") as file:
        file.seek(member.header_offset)
        magic, name, extra = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    offset = member.header_offset + _LOCAL_HEADER.size + int(name) + int(extra)
    if magic != b"PK\x03\x04" or offset + member.file_size > path.stat().st_size:
        raise Damaged(f"its member {member.filename!r} is damaged; copy or download it again")
    return offset
