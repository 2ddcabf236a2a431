"""The flags, the marker's keys and their ini defaults."""

from __future__ import annotations

import ast
import json
from typing import Any

import pytest

from ..errors import UsageError, suggest

# Enough for every place of a base-sized model on a short input, and still fit to commit.
RECORD_MB = 64
KEYS = {
    f"{side}{suffix}": text.format(side)
    for side in ("reference", "candidate")
    for suffix, text in (
        ("", "spec of the {} model, such as hf:NAME"),
        ("_python", "interpreter in which the {} runs"),
        ("_options", "options for loading the {}, as a JSON object"),
    )
}
MARKER = f"parity({'=, '.join(KEYS)}=): a comparison of two models, which runs with --parity"
FLAGS = ("parity", "parity_only", "parity_json", "parity_html", "parity_record", "parity_live")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("parity", "comparing a ported model with its reference")
    group.addoption("--parity", action="store_true", help="also run the tests marked parity")
    group.addoption("--parity-only", action="store_true", help="run nothing but parity tests")
    group.addoption("--parity-json", metavar="FILE", help="write the results as JSON")
    group.addoption("--parity-html", metavar="FILE", help="write the results as one web page")
    group.addoption(
        "--parity-record",
        action="store_true",
        help="store what reference_model gives in __parity__/, for later runs to use in its place",
    )
    group.addoption(
        "--parity-live", action="store_true", help="run the reference even if it is recorded"
    )
    parser.addini("parity_record_mb", "most MB of inner tensors to record for one bisect")
    for key, text in KEYS.items():
        parser.addini(f"parity_{key}", text)
        parser.addini(key, f"same as parity_{key}")


def is_verbose(config: pytest.Config) -> bool:
    return bool(config.getoption("verbose", 0) > 0)


def enabled(config: pytest.Config) -> bool:
    """Each of our flags implies --parity. Another plugin's --parity-bit does not."""
    return any(map(config.getoption, FLAGS))


def recording_budget(config: pytest.Config) -> int:
    try:
        size = float(config.getini("parity_record_mb") or RECORD_MB)
    except TypeError:  # under [tool.pytest], a value keeps its TOML type
        raise UsageError("parity_record_mb is not a string; put its value in quotes") from None
    except ValueError:
        size = -1
    if not 0 <= size < 1e9:
        raise UsageError("parity_record_mb is not a size; give a number of MB, such as 64")
    return int(size * 1e6)


def marker_settings(item: pytest.Item) -> dict[str, Any]:
    """The keys of the item's markers, the nearest winning."""
    settings: dict[str, Any] = {}
    for marker in item.iter_markers("parity"):
        if marker.args:
            raise UsageError("the parity marker takes keywords: write reference= and candidate=")
        for key in marker.kwargs:
            if key not in KEYS:
                raise UsageError(f"the parity marker has no key {key!r}; {suggest(key, KEYS)}")
        settings = {**marker.kwargs, **settings}
    return settings


def setting(item: pytest.Item, key: str) -> Any:
    settings = marker_settings(item)
    if key in settings:
        return settings[key]
    try:
        text = item.config.getini(f"parity_{key}") or item.config.getini(key)
    except TypeError:  # under [tool.pytest], a value keeps its TOML type
        raise UsageError(f"parity_{key} is not a string; put its value in quotes") from None
    if not key.endswith("_options") or not text:
        return text.strip("\"'") or None
    return _as_options(key, text)


def _as_options(key: str, text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):  # pytest gives a TOML table as its repr
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise UsageError(
        f'parity_{key} = {text[:200]} is not a JSON object; write it as {{"name": value}}'
    )
