"""What the fuzz tests of recordings, specs and the wire share."""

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
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
        assert peak < memory


def slots(node):
    """Each container within JSON data, with each of its keys."""
    keys = list(node) if isinstance(node, dict) else range(len(node) if type(node) is list else 0)
    return [slot for key in keys for slot in [(node, key), *slots(node[key])]]
