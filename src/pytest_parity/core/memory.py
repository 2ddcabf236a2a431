"""How much memory this process holds, and how much more it may take. Only Linux says."""

from __future__ import annotations

import re
from pathlib import Path


def _bytes(file: str, field: str) -> int | None:
    try:
        text = Path(file).read_text()
    except OSError:
        return None
    line = re.search(rf"^{field}\s*(\d+)( kB)?$", text, re.MULTILINE)
    if line is None:
        return None
    return int(line[1]) * 1024 if line[2] else int(line[1])


def held() -> int:
    """Without the pages of files, which the system can drop."""
    return _bytes("/proc/self/status", "RssAnon:") or 0


def available() -> int | None:
    """On the machine, and under the limit of a container."""
    rooms = [_bytes("/proc/meminfo", "MemAvailable:")]
    if limit := _bytes("/sys/fs/cgroup/memory.max", ""):
        used = _bytes("/sys/fs/cgroup/memory.stat", "anon") or 0
        rooms.append(limit - used)
    return min(filter(None, rooms), default=None)
