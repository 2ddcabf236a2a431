"""A one-line progress bar that shows only on a terminal, and erases itself."""

from __future__ import annotations

import shutil
import sys
import time

# Quick work should not flash a bar, and slow work need not redraw more often than this.
_REDRAW_SECONDS = 0.1
_BAR_COLUMNS = 24


class Progress:
    """`with Progress("reading", total) as bar: bar.advance(amount, note)`"""

    def __init__(self, label: str, total: float) -> None:
        self._label, self._total, self._done = label, total, 0.0
        self._stream = sys.stderr if sys.stderr is not None and sys.stderr.isatty() else None
        self._drawn_at = time.monotonic()
        self._width = 0

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            self._draw("", end="\r")

    def advance(self, amount: float = 1, note: str = "") -> None:
        self._done += amount
        if self._stream is None or time.monotonic() - self._drawn_at < _REDRAW_SECONDS:
            return
        share = min(self._done / self._total, 1) if self._total else 1
        bar = "#" * round(share * _BAR_COLUMNS)
        line = f"{self._label} [{bar:<{_BAR_COLUMNS}}] {share:4.0%} {note}"
        self._draw("".join(filter(str.isprintable, line))[: shutil.get_terminal_size().columns - 1])

    def _draw(self, line: str, end: str = "") -> None:
        print(f"\r{line:<{self._width}}", end=end, file=self._stream, flush=True)
        self._width, self._drawn_at = len(line), time.monotonic()
