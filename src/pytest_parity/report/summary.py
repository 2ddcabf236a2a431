"""The parity section at the end of a pytest run."""

from __future__ import annotations

from collections.abc import Iterator

from . import terminal
from .outcomes import ReportedTest, RunReport, agreement
from .words import count, first_few, printable, wrap

UNUSED_SHOWN = 20

MarkedLine = tuple[str, dict[str, bool]]  # with pytest's markup


def section(run: RunReport, *, verbose: bool = False) -> Iterator[MarkedLine]:
    for test in run.tests:
        if test.checks or test.remarks:
            yield from _test(test, run.saved.get(test.id), verbose)
    if run.checks:
        yield agreement(run.checks), {}
    if run.saved:
        files: dict[str, int] = {}
        for recording in run.saved.values():
            files.update(recording)
        yield f"{count(len(run.saved), 'recording')}, {_size(files)} in all", {}
    if run.unused:
        yield f"{count(len(run.unused), 'unused recording file')} to delete:", {"yellow": True}
        for path in first_few(run.unused, UNUSED_SHOWN):
            yield f"  {printable(path)}", {}


def _test(test: ReportedTest, files: dict[str, int] | None, verbose: bool) -> Iterator[MarkedLine]:
    yield printable(test.id), {"bold": True}
    if test.checks:
        header, *rows = terminal.check_table(test.checks)
        yield header, {}
        for check, row in zip(test.checks, rows):
            colours = {"green": check.ok, "red": check.differs, "yellow": check.verdict == "unsure"}
            yield row, colours
    for line in _notes(test, files, verbose):
        yield line, {}


def _notes(test: ReportedTest, files: dict[str, int] | None, verbose: bool) -> Iterator[str]:
    if any(check.differs for check in test.checks) and not verbose:
        yield from terminal.short_notes(test.checks)
    else:
        for check in test.checks:
            yield from terminal.notes(check)
    for remark in test.remarks:
        yield from wrap("  ", remark, "    ")
    if files:
        manifest = next(iter(files))
        yield from wrap("  ", f"recorded in {manifest}, {_size(files)}", "    ")


def _size(files: dict[str, int]) -> str:
    total = sum(files.values())
    return f"{total / 1e6:,.1f} MB" if total >= 1e6 else f"{total / 1e3:,.1f} kB"
