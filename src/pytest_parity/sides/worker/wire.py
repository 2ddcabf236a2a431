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
    length_and_header = memoryview(_LENGTH.pack(len(header)) + header)
    return [length_and_header, *(buffer.data for buffer in buffers)]


def send(write: Callable[[memoryview], int], message: list[memoryview]) -> None:
    for view in message:
        while view:
            written = write(view)
            view = view[written:]


def receive(read_into: Callable[[memoryview], int]) -> tuple[Any, list[Array]]:
    """The next message. Raises EOFError if the other end has gone."""
    prefix = _read(read_into, _LENGTH.size, limit=_LENGTH.size)
    (header_size,) = _LENGTH.unpack(prefix.tobytes())
    try:
        header = _read(read_into, header_size, limit=MAX_HEADER_BYTES)
        body, sizes = json.loads(header.tobytes())
        buffers = [_read(read_into, size, limit=MAX_BUFFER_BYTES) for size in sizes]
    except (ValueError, TypeError, RecursionError, MemoryError) as error:
        raise WireError(f"unreadable message ({error})") from None
    return body, buffers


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
