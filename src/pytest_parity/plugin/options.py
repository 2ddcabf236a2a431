"""The flags, the marker's keys and their ini defaults."""

from __future__ import annotations

import ast
import json
from typing import Any

import pytest

from ..errors import UsageError, suggest

KEYS = {
    f"{side}{suffix}": text.format(side)
    for side in ("reference", "candidate")
    for suffix, text in (
        ("", "spec of the {} model, such as hf:NAME"),
        ("_python", "interpreter in which the {} runs"),
        ("_options", "options for loading the {}, as a JSON object"),
    )
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("parity", "comparing a ported model with its reference")
    group.addoption("--parity", action="store_true", help="also run the tests marked parity")
    group.addoption("--parity-only", action="store_true", help="run nothing but parity tests")
    for key, text in KEYS.items():
        parser.addini(f"parity_{key}", text)
        parser.addini(key, f"same as parity_{key}")


def enabled(config: pytest.Config) -> bool:
    """Every --parity-* flag implies --parity."""
    flags = vars(config.option).items()
    return any(value for name, value in flags if name.partition("_")[0] == "parity")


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
    for parse in (json.loads, ast.literal_eval):  # pytest gives a TOML table as its repr
        try:
            return parse(text)
        except (ValueError, SyntaxError):
            continue
    raise UsageError(f'parity_{key} = {text} is not a JSON object; write it as {{"name": value}}')
