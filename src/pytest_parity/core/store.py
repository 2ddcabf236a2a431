"""Holds copies of tensors: in memory up to a budget, and on disk past it."""

from __future__ import annotations

import ctypes
import errno
import os
import sys
import tempfile
from typing import IO

import numpy as np

from ..errors import UsageError
from .spans import SPAN, spans
from .tensors import Array

BUDGET_VARIABLE = "PARITY_MEMORY_MB"
DEFAULT_BUDGET_MB = 1024
# Anything smaller stays in memory: it costs little, and a loop makes very many of them.
MIN_SPILL_BYTES = 1 << 14
# A rerun in float64 holds a layer's input and result at twice their size.
WORKING_COPIES = 4


def budget_bytes() -> int:
    text = os.environ.get(BUDGET_VARIABLE, "").strip() or str(DEFAULT_BUDGET_MB)
    if not text.isdecimal():
        raise UsageError(f"{BUDGET_VARIABLE}={text} is not a size; give a whole number of MB")
    return int(text) << 20


class Kept:
    """One tensor. A spilt one is mapped for each use, so its pages do not stay resident."""

    def __init__(self, array: Array) -> None:
        self.shape: tuple[int, ...] = array.shape
        self.dtype = array.dtype
        self._array: Array | None = array
        self._place: tuple[IO[bytes], int] | None = None

    def get(self) -> Array:
        if self._array is not None:
            return self._array
        assert self._place is not None
        file, offset = self._place
        return np.asarray(np.memmap(file, self.dtype, "c", offset, self.shape))

    def spill(self, file: IO[bytes]) -> None:
        array = self.get()
        self._place = file, file.seek(0, os.SEEK_END)
        for _, index in spans(array.shape, SPAN):
            file.write(np.ascontiguousarray(array[index]).data)
        file.flush()
        self._array = None


class Store:
    """`share` is of the budget. The rest is for the tensors being worked on."""

    def __init__(self, share: float = 0.5) -> None:
        self._budget = budget_bytes()
        self._room = int(self._budget * share)
        self._resident: list[Kept] = []
        self._held = 0
        self._file: IO[bytes] | None = None
        self.spilt = 0

    def keep(self, array: Array) -> Kept:
        """A copy, made at once: a later in-place operation may rewrite the original."""
        if array.nbytes < MIN_SPILL_BYTES:
            return Kept(np.array(array, order="C"))
        self._room = min(self._room, self._budget - WORKING_COPIES * array.nbytes)
        while self._resident and self._held > self._room:
            self._held -= self._spill(self._resident.pop())
        if self._held + array.nbytes > self._room:
            kept = Kept(array)
            self._spill(kept)
            return kept
        self._held += array.nbytes
        self._resident.append(Kept(np.array(array, order="C")))
        return self._resident[-1]

    def _spill(self, kept: Kept) -> int:
        size = kept.get().nbytes
        # The file has no name, so it goes with the process, however that ends.
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        try:
            kept.spill(self._file)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise UsageError(
                f"{tempfile.gettempdir()} filled up with captured tensors; use a shorter input, "
                f"raise {BUDGET_VARIABLE}, or point TMPDIR at a larger disk"
            ) from None
        self.spilt += size
        return size

    def make_room(self) -> None:
        """Before a run, if memory is short. Pages that are given back take time to get again."""
        if self.spilt:
            trim_heap()

    def close(self) -> None:
        if self._file:
            self._file.close()


def trim_heap() -> None:
    """glibc holds on to what a run freed, though the next run's large tensors cannot use it."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if trim:
        trim(ctypes.c_size_t(0))
