"""The three ways to ask for a verdict, through the public names alone, counting the runs."""

from __future__ import annotations

import contextlib
import io
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from pytest_parity import Parity, cli

SIDES = ("reference", "candidate")
REPORT = Path("report.json")


@dataclass(frozen=True)
class Reply:
    verdict: str
    checks: Sequence[Any]  # each a `Check`, or a check of the JSON report with the same fields
    runs: dict[str, int]
    report: str


class RunCounter(logging.Handler):
    """The logger has one record for every run that is really made."""

    def __init__(self) -> None:
        super().__init__()
        self.runs = dict.fromkeys(SIDES, 0)

    def emit(self, record: logging.LogRecord) -> None:
        for side in SIDES:
            if record.getMessage().startswith(f"run the {side} "):
                self.runs[side] += 1


@contextlib.contextmanager
def counting_runs() -> Iterator[dict[str, int]]:
    logger, counter = logging.getLogger("pytest_parity"), RunCounter()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(counter)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # a framework may have given the root logger a handler that prints
    try:
        yield counter.runs
    finally:
        logger.removeHandler(counter)
        logger.setLevel(level)
        logger.propagate = propagate


def check(*arguments: object) -> Reply:
    """`parity check`, with these arguments."""
    with _captured() as output, counting_runs() as runs:
        cli.main(["check", *map(str, arguments), f"--json={REPORT}"])
    return _from_report(runs, output.getvalue())


def bisect(reference: Any, candidate: Any, **options: Any) -> Reply:
    with counting_runs() as runs:
        result = Parity().bisect(reference, candidate, **options)
    return Reply(result.verdict, [result], runs, str(result))


def replay(test_file: Path) -> Reply:
    """Records the reference of a test, and then runs the test against that recording."""
    Path("pytest.ini").touch()
    arguments = [str(test_file), "-q", "--import-mode=importlib", "-p", "no:cacheprovider"]
    with _captured() as output:
        pytest.main([*arguments, "--parity-record"])
        if not any(Path("__parity__").glob("*/*.json")):
            raise RuntimeError(f"nothing was recorded:\n{output.getvalue()}")
    with _captured() as output, counting_runs() as runs:
        pytest.main([*arguments, f"--parity-json={REPORT}"])
    return _from_report(runs, output.getvalue())


@contextlib.contextmanager
def _captured() -> Iterator[io.StringIO]:
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        yield output


def _from_report(runs: dict[str, int], output: str) -> Reply:
    if not REPORT.exists():
        raise RuntimeError(f"there is no verdict:\n{output}")
    report = json.loads(REPORT.read_text(), object_hook=lambda fields: SimpleNamespace(**fields))
    (test,) = report.tests
    if not test.checks:
        raise RuntimeError(f"nothing was checked:\n{output}")
    return Reply(report.verdict, test.checks, runs, output)
