"""Holds captured tensors: in memory up to a budget, and on disk past it."""

from __future__ import annotations

import errno
import os
import tempfile
from typing import IO

import numpy as np

from ..errors import UsageError
from ..numerics.tensors import Array

BUDGET_VARIABLE = "PARITY_MEMORY_MB"
DEFAULT_BUDGET_MB = 1024
# Anything smaller stays in memory: it costs little, and a loop makes very many of them.
MIN_SPILL_BYTES = 1 << 14


def budget_bytes() -> int:
    text = os.environ.get(BUDGET_VARIABLE, "").strip() or str(DEFAULT_BUDGET_MB)
    if not text.isdecimal():
        raise UsageError(f"{BUDGET_VARIABLE}={text} is not a size; give a whole number of MB")
    return int(text) << 20


class Kept:
    """One tensor. A spilt one is mapped for each use, so its pages do not stay resident."""

    def __init__(self, array: Array, file: IO[bytes] | None = None, offset: int = 0) -> None:
        self.shape: tuple[int, ...] = array.shape
        self.dtype = array.dtype
        self._array = array if file is None else None
        self._file, self._offset = file, offset

    def get(self) -> Array:
        if self._array is not None:
            return self._array
        assert self._file is not None
        return np.asarray(np.memmap(self._file, self.dtype, "c", self._offset, self.shape))


class Store:
    def __init__(self) -> None:
        self._room = budget_bytes() // 2  # the rest is for the tensors being worked on
        self._file: IO[bytes] | None = None
        self.spilt = 0

    def keep(self, array: Array) -> Kept:
        """A copy, made at once: a later in-place operation may rewrite the original."""
        if array.nbytes <= self._room or array.nbytes < MIN_SPILL_BYTES:
            self._room -= array.nbytes
            return Kept(np.array(array, order="C"))
        # The file has no name, so it goes with the process, however that ends.
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        offset = self._file.seek(0, os.SEEK_END)
        try:
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise UsageError(
                f"{tempfile.gettempdir()} filled up with captured tensors; use a shorter input, "
                f"raise {BUDGET_VARIABLE}, or point TMPDIR at a larger disk"
            ) from None
        self.spilt += array.nbytes
        return Kept(array, self._file, offset)

    def close(self) -> None:
        if self._file:
            self._file.close()
