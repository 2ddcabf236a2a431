"""Results as strict JSON data and back, and `--parity-json`, which docs/formats.md describes."""

from __future__ import annotations

import dataclasses
import json
import math
import types
import typing
from functools import cache
from typing import Any

from ..results import Check
from ..seals import SEAL
from ..verdict.gaps import Gap
from .outcomes import Outcome, Run
from .terminal import render

FORMAT = "pytest-parity report"
# A new key keeps the version. Removing one, or changing what it means, raises it.
VERSION = 1
_hints = cache(typing.get_type_hints)
_NON_FINITE = ("nan", "inf", "-inf")


def json_report(run: Run) -> str:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "seal": SEAL,
        "ok": run.ok,
        "verdict": run.verdict,
        "tests": [_test(test) for test in run.tests],
        "unused_recordings": run.unused,
    }
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _test(test: Outcome) -> dict[str, Any]:
    data: dict[str, Any] = to_data(test)
    for check, entry in zip(test.checks, data["checks"]):
        entry["ok"], entry["verdict"] = check.ok, check.verdict
        del entry["evidence"]
        for each in entry["rows"] + entry["findings"]:
            del each["heat"]  # there only when a page is drawn too
    return {**data, "verdict": test.verdict}


def to_data(value: Any) -> Any:
    """The outputs themselves are left out. A float that JSON lacks is "nan", "inf" or "-inf"."""
    if isinstance(value, Gap):
        return value.as_json()
    if dataclasses.is_dataclass(value):
        kept = [field.name for field in dataclasses.fields(value) if field.compare]
        return {name: to_data(getattr(value, name)) for name in kept}
    if isinstance(value, (tuple, list)):
        return [to_data(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def check_from(data: dict[str, Any]) -> Check:
    check: Check = _build(Check, data)
    return dataclasses.replace(check, _render=render)


def _build(kind: Any, data: Any) -> Any:
    if kind is Gap:
        return Gap.from_json(data)
    union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    options = typing.get_args(kind) if union else (kind,)
    if isinstance(data, dict):
        cls: Any = next(option for option in options if dataclasses.is_dataclass(option))
        hints = _hints(cls)
        return cls(**{k: _build(hints[k], v) for k, v in data.items() if k in hints})
    if isinstance(data, list):
        item = next(typing.get_args(o)[0] for o in options if typing.get_origin(o) is tuple)
        return tuple(_build(item, each) for each in data)
    return float(data) if float in options and data in _NON_FINITE else data
