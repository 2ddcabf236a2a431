"""`--write-test`: a run of `parity check` as a test. Every value in it is a literal."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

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
    keys = [key for side, spec in zip(SIDES, specs) for key in _marker_keys(side, spec, paths)]
    arguments = ["reference_model", "candidate_model"]
    if inputs:
        arguments.append(f"inputs={paths.code(str(inputs))}")
    arguments += [f"{name}={_literal(value)}" for name, value in options.items()]

    secrets = [spec.options[name] for _, spec, name in _secrets(specs)]
    standard = []
    if not all(isinstance(value, str) for value in secrets):
        standard.append("import json")
    if secrets:
        standard.append("import os")
    if paths.used:
        standard.append("from pathlib import Path")
    imports = [*standard, "", "import pytest"] if standard else ["import pytest"]
    if paths.used:
        imports += ["", "HERE = Path(__file__).parent"]
    test = [
        "@pytest.mark.parity(",
        *(f"    {key}," for key in keys),
        ")",
        "def test_port(parity, reference_model, candidate_model):",
        f"    parity.check({', '.join(arguments)})",
    ]
    return "\n".join([_HEAD, *imports, "", "", *test, ""])


def variables(specs: Sequence[Spec]) -> list[str]:
    """Those of the environment, from which the test takes what must not be committed."""
    return list(dict.fromkeys(_variable(side, name) for side, _, name in _secrets(specs)))


class _Paths:
    def __init__(self, file: Path) -> None:
        self._folder, self.used = os.path.abspath(file.parent), False

    def code(self, text: str, prefix: str = "") -> str:
        if os.path.isabs(os.path.expanduser(text)) or not os.path.lexists(text):
            return ascii(prefix + text)
        self.used = True
        path = f"str(HERE / {os.path.relpath(os.path.abspath(text), self._folder)!a})"
        return f"{prefix!a} + {path}" if prefix else path


def _marker_keys(side: str, spec: Spec, paths: _Paths) -> Iterator[str]:
    target = paths.code(spec.target, f"{spec.scheme}:") if spec.kind.is_path else ascii(str(spec))
    yield f"{side}={target}"
    if spec.python:
        yield f"{side}_python={paths.code(spec.python)}"
    if spec.options:
        items = (f"{name!a}: {_option(side, name, value)}" for name, value in spec.options.items())
        yield f"{side}_options={{{', '.join(items)}}}"


def _secrets(specs: Sequence[Spec]) -> Iterator[tuple[str, Spec, str]]:
    for side, spec in zip(SIDES, specs):
        yield from ((side, spec, name) for name, v in spec.options.items() if is_secret(name, v))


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
