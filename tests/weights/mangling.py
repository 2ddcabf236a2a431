"""`python mangling.py ROUNDS FILE...` reads mangled copies of valid checkpoints, under caps.

Each must read consistently, or be refused with its name. The last line printed is the failing case.
"""

import contextlib
import faulthandler
import io
import random
import resource
import sys
import zipfile
from pathlib import Path

import h5py  # noqa: F401  (loaded before the cap on memory is set)
import numpy as np

from pytest_parity.errors import UsageError
from pytest_parity.formats.opening import open_checkpoint

# The files are some kilobytes long, and read in milliseconds.
SECONDS = 20
MEMORY = 256 << 20


def mangled(content, rng):
    data = bytearray(content)
    for _ in range(rng.choice((1, 1, 4))):
        at, length = rng.randrange(len(data) + 1), rng.choice((1, 1, 1, 4, 8))
        data[at : at + length] = rng.choice(
            (b"\0" * length, b"\xff" * length, rng.randbytes(length), b"", b"9" * 8 * length)
        )
    return bytes(data)


def mangled_inside(content, rng):
    """A zip's checksum would otherwise keep most damage from the parser of its member."""
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(out := io.BytesIO(), "w") as new,
    ):
        members = old.infolist()
        (chosen,) = rng.choices(members, [member.file_size for member in members])
        for member in members:
            data = old.read(member)
            data = mangled(data, rng) if member is chosen else data
            new.writestr(member.filename, data, member.compress_type)
    return out.getvalue()


def refusal(path):
    try:
        with open_checkpoint(path) as checkpoint:
            for entry in checkpoint.entries.values():
                values = entry.values()
                assert values.shape == entry.shape
                np.testing.assert_array_equal(entry.spans()(0, entry.size), values.ravel())
    except UsageError as error:
        return str(error)
    return None


def fuzz(valid, rounds):
    content, path, refused = valid.read_bytes(), valid.with_name("mangled"), 0
    assert refusal(valid) is None
    for seed in range(rounds):
        print(valid, seed, flush=True)
        change = mangled_inside if seed % 2 and content.startswith(b"PK") else mangled
        path.write_bytes(change(content, random.Random(seed)))
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        if message := refusal(path):
            assert str(path.parent) in message and "MemoryError" not in message, message
            refused += 1
    assert refused


def cap_memory():
    with contextlib.suppress(FileNotFoundError):  # only Linux enforces the cap
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY, used + MEMORY))


if __name__ == "__main__":
    cap_memory()
    for name in sys.argv[2:]:
        fuzz(Path(name), int(sys.argv[1]))
