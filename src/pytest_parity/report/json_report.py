"""`--parity-json`: a run as strict JSON. docs/formats.md describes it."""

from __future__ import annotations

import json
from typing import Any

from .data import to_data
from .outcomes import Outcome, Run

FORMAT = "pytest-parity report"
# A new key keeps the version. Removing one, or changing what it means, raises it.
VERSION = 1


def json_report(run: Run) -> str:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "ok": run.ok,
        "tests": [_test(test) for test in run.tests],
        "unused_recordings": run.unused,
    }
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _test(test: Outcome) -> dict[str, Any]:
    data: dict[str, Any] = to_data(test)
    for check, entry in zip(test.checks, data["checks"]):
        entry["ok"] = check.ok
        for each in entry["rows"] + entry["findings"]:
            del each["heat"]  # there only when a page is drawn too
    return data
