"""Messages on a pipe: a length, a JSON header, then raw buffers."""

from __future__ import annotations

import json
import struct
from typing import Any, Callable

import numpy as np

from ...core.tensors import Array
from ...errors import UsageError

_LENGTH = struct.Struct("<Q")
# Well above any real message, and low enough that a corrupt length is refused at once.
MAX_HEADER_BYTES = 1 << 28
MAX_BUFFER_BYTES = 1 << 37


class WireError(Exception):
    """The bytes on the pipe are not a message."""


def frame(body: Any, buffers: list[Array]) -> list[memoryview]:
    """A message's bytes. One that the other end would refuse is refused here, with a remedy."""
    sizes = [buffer.nbytes for buffer in buffers]
    header = json.dumps([body, sizes]).encode()
    if len(header) > MAX_HEADER_BYTES or max(sizes, default=0) > MAX_BUFFER_BYTES:
        raise UsageError(
            f"a value is too large to send: the limits are {MAX_HEADER_BYTES >> 20} MiB of plain "
            f"values and {MAX_BUFFER_BYTES >> 30} GiB a tensor; put long lists in arrays"
        )
    return [memoryview(_LENGTH.pack(len(header)) + header), *(buffer.data for buffer in buffers)]


def send(write: Callable[[memoryview], int], message: list[memoryview]) -> None:
    for view in message:
        while view:
            view = view[write(view) :]


def receive(read_into: Callable[[memoryview], int]) -> tuple[Any, list[Array]]:
    """The next message. Raises EOFError if the other end has gone."""
    (length,) = _LENGTH.unpack(_read(read_into, _LENGTH.size, _LENGTH.size).tobytes())
    try:
        body, sizes = json.loads(_read(read_into, length, MAX_HEADER_BYTES).tobytes())
        return body, [_read(read_into, size, MAX_BUFFER_BYTES) for size in sizes]
    except (ValueError, TypeError, RecursionError, MemoryError) as error:
        raise WireError(f"unreadable message ({error})") from None


def _read(read_into: Callable[[memoryview], int], size: int, limit: int) -> Array:
    if not 0 <= size <= limit:
        raise WireError(f"a message declares {size:,} bytes, and the limit is {limit:,}")
    buffer = np.empty(size, np.uint8)
    view = buffer.data
    while view:
        count = read_into(view)
        if not count:
            raise EOFError
        view = view[count:]
    return buffer
