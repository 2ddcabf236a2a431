"""What the fuzz tests of recordings, specs and the wire share."""

import linecache
import signal
import tracemalloc
from contextlib import contextmanager

import pytest

# Of this process's own CPU time, which other load does not lengthen. A case takes milliseconds.
CPU_SECONDS = 10
MEMORY_BYTES = 10**7
ODD_VALUES = [None, True, -1, 10**9, 2**70, 1.5, "", "tensor", "../x", [], [[]], ["other"], {}]


@contextmanager
def capped(memory=MEMORY_BYTES):
    before = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("over the cap on time"))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    tracemalloc.start()
    try:
        yield
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        if peak >= memory:
            peak -= bytes_of_interned_strings()
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
        assert peak < memory


def bytes_of_interned_strings():
    """pathlib interns each part of a path, so now and then Python rebuilds its table of those.

    With several frameworks imported that is one block of 15 MB, whatever file is being read.
    """
    total = 0
    for line in tracemalloc.take_snapshot().statistics("lineno"):
        frame = line.traceback[0]
        if "sys.intern(" in linecache.getline(frame.filename, frame.lineno):
            total += line.size
    return total


def slots(node):
    """Each container within JSON data, with each of its keys."""
    keys = list(node) if isinstance(node, dict) else range(len(node) if type(node) is list else 0)
    return [slot for key in keys for slot in [(node, key), *slots(node[key])]]
