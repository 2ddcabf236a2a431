"""The parity section at the end of a pytest run."""

from __future__ import annotations

from collections.abc import Iterator

from . import terminal
from .outcomes import Outcome, Run, agreement
from .words import count, printable, wrap

UNUSED_SHOWN = 20

Line = tuple[str, dict[str, bool]]  # with pytest's markup


def section(run: Run) -> Iterator[Line]:
    for test in run.tests:
        if test.checks or test.remarks:
            yield from _test(test, run.saved.get(test.id))
    if run.checks:
        yield agreement(run.checks), {}
    if run.saved:
        files = {path: size for each in run.saved.values() for path, size in each.items()}
        yield f"{count(len(run.saved), 'recording')}, {_size(files)} in all", {}
    if run.unused:
        yield f"{count(len(run.unused), 'unused recording file')} to delete:", {"yellow": True}
        for path in run.unused[:UNUSED_SHOWN] + ["..."] * (len(run.unused) > UNUSED_SHOWN):
            yield f"  {printable(path)}", {}


def _test(test: Outcome, files: dict[str, int] | None) -> Iterator[Line]:
    yield printable(test.id), {"bold": True}
    if test.checks:
        header, *rows = terminal.check_table(test.checks)
        yield header, {}
        for check, row in zip(test.checks, rows):
            yield (
                row,
                {"green": check.ok, "red": check.differs, "yellow": check.verdict == "unsure"},
            )
    recorded = [f"recorded in {next(iter(files))}, {_size(files)}"] if files else []
    notes = [line for check in test.checks for line in terminal.notes(check)]
    remarks = [line for text in test.remarks + recorded for line in wrap("  ", text, "    ")]
    yield from ((line, {}) for line in notes + remarks)


def _size(files: dict[str, int]) -> str:
    total = sum(files.values())
    return f"{total / 1e6:,.1f} MB" if total >= 1e6 else f"{total / 1e3:,.1f} kB"
