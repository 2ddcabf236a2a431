"""Opens an HDF5 file so that a damaged table of strings is an error. HDF5 would loop for ever."""

from __future__ import annotations

import os
import struct
from typing import IO, Any

from .limits import Damaged, check_header

_MAGIC = b"GCOL\x01"
_HEAP = struct.Struct("<8xQ")  # its size
_OBJECT = struct.Struct("<H6xQ")  # its index, which is 0 for the free space, and its size


def open_hdf5(source: IO[bytes]) -> Any:
    try:
        import h5py
    except ImportError:
        raise Damaged("Keras and HDF5 files need h5py: pip install h5py") from None
    return h5py.File(CheckedHeaps(source), "r")


class CheckedHeaps:
    """A file for h5py to read."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell = file.seek, file.tell

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        if data.startswith(_MAGIC) and len(data) >= _HEAP.size:
            (declared,) = _HEAP.unpack_from(data)
            check_header(declared)
            rest = self._file.read(max(declared - len(data), 0))
            self._file.seek(-len(rest), os.SEEK_CUR)
            _check((data + rest)[:declared])
        return data


def _check(heap: bytes) -> None:
    position = _HEAP.size
    while position + _OBJECT.size <= len(heap):
        index, size = _OBJECT.unpack_from(heap, position)
        padding = -size % 8
        step = _OBJECT.size + size + padding if index else size
        if not 0 < step <= len(heap) - position:
            raise Damaged("its table of strings is damaged; copy or download it again")
        position += step
