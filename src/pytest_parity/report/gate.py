"""`--write-test`: a run of `parity check` as a test. Every value in it is a literal."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..core.secrets import is_secret
from ..seals import SEAL
from ..sides.specs import Spec

SIDES = ("reference", "candidate")
_HEAD = f'''"""Written by `parity check --write-test`. Run it with `pytest --parity`."""

# Once you change this file, that command no longer replaces it: {SEAL}
'''


def gate(file: Path, specs: Sequence[Spec], inputs: Path | None, options: Mapping[str, Any]) -> str:
    """A relative path is kept relative to the file, so that the test runs in any checkout."""
    paths = _Paths(file)
    test = [
        *_marker(specs, paths),
        "def test_port(parity, reference_model, candidate_model):",
        f"    parity.check({_arguments(inputs, options, paths)})",
    ]
    return "\n".join([_HEAD, *_preamble(specs, uses_paths=paths.used), "", "", *test, ""])


def variables(specs: Sequence[Spec]) -> list[str]:
    """Those of the environment, from which the test takes what must not be committed."""
    return list(dict.fromkeys(secret.variable for secret in _secrets(specs)))


class _Paths:
    """Writes paths as code, and notes whether any of them needs `HERE`."""

    def __init__(self, file: Path) -> None:
        self._folder, self.used = os.path.abspath(file.parent), False

    def code(self, text: str, prefix: str = "") -> str:
        if os.path.isabs(os.path.expanduser(text)) or not os.path.lexists(text):
            return ascii(prefix + text)
        self.used = True
        path = f"str(HERE / {os.path.relpath(os.path.abspath(text), self._folder)!a})"
        return f"{prefix!a} + {path}" if prefix else path


def _preamble(specs: Sequence[Spec], *, uses_paths: bool) -> list[str]:
    """The imports, and `HERE`."""
    secrets = list(_secrets(specs))
    lines = []
    if not all(isinstance(secret.value, str) for secret in secrets):
        lines.append("import json")
    if secrets:
        lines.append("import os")
    if uses_paths:
        lines.append("from pathlib import Path")
    if lines:
        lines.append("")
    lines.append("import pytest")
    if uses_paths:
        lines += ["", "HERE = Path(__file__).parent"]
    return lines


def _arguments(inputs: Path | None, options: Mapping[str, Any], paths: _Paths) -> str:
    arguments = ["reference_model", "candidate_model"]
    if inputs:
        arguments.append(f"inputs={paths.code(str(inputs))}")
    arguments += [f"{name}={_literal(value)}" for name, value in options.items()]
    return ", ".join(arguments)


def _marker(specs: Sequence[Spec], paths: _Paths) -> Iterator[str]:
    yield "@pytest.mark.parity("
    for side, spec in zip(SIDES, specs):
        for key in _marker_keys(side, spec, paths):
            yield f"    {key},"
    yield ")"


def _marker_keys(side: str, spec: Spec, paths: _Paths) -> Iterator[str]:
    target = paths.code(spec.target, f"{spec.scheme}:") if spec.kind.is_path else ascii(str(spec))
    yield f"{side}={target}"
    if spec.python:
        yield f"{side}_python={paths.code(spec.python)}"
    if spec.options:
        items = (f"{name!a}: {_option(side, name, value)}" for name, value in spec.options.items())
        yield f"{side}_options={{{', '.join(items)}}}"


class _Secret(NamedTuple):
    variable: str
    value: Any


def _secrets(specs: Sequence[Spec]) -> Iterator[_Secret]:
    for side, spec in zip(SIDES, specs):
        for name, value in spec.options.items():
            if is_secret(name, value):
                yield _Secret(_variable(side, name), value)


def _option(side: str, name: str, value: Any) -> str:
    if not is_secret(name, value):
        return _literal(value)
    # With a default, so that a run with a recording of the reference needs none of them.
    if isinstance(value, str):
        return f"os.environ.get({_variable(side, name)!r})"
    return f"json.loads(os.environ.get({_variable(side, name)!r}, 'null'))"


def _variable(side: str, name: str) -> str:
    if name == "token":
        return "HF_TOKEN"
    return re.sub(r"[^A-Z0-9]", "_", f"{side}_{name}".upper())


def _literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    return ascii(value)
