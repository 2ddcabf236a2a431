"""How much memory this process holds, and how much more it may take. Only Linux says."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path


def _bytes(file: str, field: str) -> int | None:
    with suppress(OSError):
        if found := re.search(rf"^{field}\s*(\d+)( kB)?$", Path(file).read_text(), re.MULTILINE):
            return int(found[1]) << 10 * bool(found[2])
    return None


def held() -> int:
    """Without the pages of files, which the system can drop."""
    return _bytes("/proc/self/status", "RssAnon:") or 0


def available() -> int | None:
    """On the machine, and under the limit of a container."""
    limit = _bytes("/sys/fs/cgroup/memory.max", "")
    within = limit and limit - (_bytes("/sys/fs/cgroup/memory.stat", "anon") or 0)
    return min(filter(None, (_bytes("/proc/meminfo", "MemAvailable:"), within)), default=None)
