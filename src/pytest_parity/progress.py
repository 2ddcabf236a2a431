"""A one-line progress bar that shows on a terminal, and erases itself."""

from __future__ import annotations

import shutil
import sys
import time

# Quick work should not flash a bar, and slow work need not redraw more often than this.
_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 10
_BAR_COLUMNS = 24


class Progress:
    """`with Progress("reading", total) as bar: bar.advance(amount, note)`"""

    def __init__(self, label: str, total: float, *, logs: bool = False) -> None:
        """With `logs`, slow work writes a line now and then where there is no terminal."""
        self._label, self._total, self._done, self._logs = label, total, 0.0, logs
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
        waited = time.monotonic() - self._drawn_at
        if self._stream is not None:
            # A step that logs is a long one, so it is always shown.
            if self._logs or waited >= _REDRAW_SECONDS:
                self._draw(self._line(note))
        elif self._logs and waited > _LOG_SECONDS:
            print(f"{self._label} {self._done:g}/{self._total:g} {note}", file=sys.stderr)
            self._drawn_at = time.monotonic()

    def _line(self, note: str) -> str:
        share = min(self._done / self._total, 1) if self._total else 1
        bar = "#" * round(share * _BAR_COLUMNS)
        line = f"{self._label} [{bar:<{_BAR_COLUMNS}}] {share:4.0%} {note}"
        printable = "".join(filter(str.isprintable, line))
        return printable[: shutil.get_terminal_size().columns - 1]

    def _draw(self, line: str, end: str = "") -> None:
        print(f"\r{line:<{self._width}}", end=end, file=self._stream, flush=True)
        self._width, self._drawn_at = len(line), time.monotonic()
