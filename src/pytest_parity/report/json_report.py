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
from .outcomes import ReportedTest, RunReport
from .terminal import render

FORMAT = "pytest-parity report"
# A new key keeps the version. Removing one, or changing what it means, raises it.
VERSION = 1
_hints = cache(typing.get_type_hints)
_NON_FINITE = ("nan", "inf", "-inf")


def json_report(run: RunReport) -> str:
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


def _test(test: ReportedTest) -> dict[str, Any]:
    data: dict[str, Any] = to_data(test)
    for check, entry in zip(test.checks, data["checks"]):
        entry["ok"], entry["verdict"] = check.ok, check.verdict
        del entry["evidence"]
        for item in entry["rows"] + entry["findings"]:
            del item["heat"]  # there only when a page is drawn too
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
    if hasattr(value, "item"):  # one of numpy's scalars
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def check_from(data: dict[str, Any]) -> Check:
    check: Check = _build(Check, data)
    return dataclasses.replace(check, _render=render)


def _build(hint: Any, data: Any) -> Any:
    """The value of this type that `to_data` gave `data` for."""
    if hint is Gap:
        return Gap.from_json(data)
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    if isinstance(data, dict):
        return _build_dataclass(next(filter(dataclasses.is_dataclass, options)), data)
    if isinstance(data, list):
        return _build_tuple(options, data)
    if float in options and data in _NON_FINITE:
        return float(data)
    return data


def _build_dataclass(cls: Any, data: dict[str, Any]) -> Any:
    hints = _hints(cls)
    fields = {name: _build(hints[name], value) for name, value in data.items() if name in hints}
    return cls(**fields)


def _build_tuple(options: tuple[Any, ...], data: list[Any]) -> tuple[Any, ...]:
    hint = next(option for option in options if typing.get_origin(option) is tuple)
    item_hint = typing.get_args(hint)[0]
    return tuple(_build(item_hint, item) for item in data)
