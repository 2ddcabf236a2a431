"""`--write-test`: a run of `parity check` as a test. Every value in it is a literal."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..runners.specs import Spec

FIRST_LINE = '"""Written by `parity check --write-test`. Run it with `pytest --parity`."""'


def gate(file: Path, specs: Sequence[Spec], inputs: Path | None, options: Mapping[str, Any]) -> str:
    """A relative path is kept relative to the file, so that the test runs in any checkout."""

    def path(text: str, prefix: str = "") -> str:
        if os.path.isabs(os.path.expanduser(text)) or not os.path.lexists(text):
            return ascii(prefix + text)
        moved = os.path.relpath(os.path.abspath(text), os.path.abspath(file.parent))
        return f"{prefix!a} + " * bool(prefix) + f"str(HERE / {moved!a})"

    keys = []
    for side, spec in zip(("reference", "candidate"), specs):
        target = path(spec.target, f"{spec.scheme}:") if spec.kind.is_path else ascii(str(spec))
        keys.append(f"{side}={target}")
        keys += [f"{side}_python={path(spec.python)}"] if spec.python else []
        keys += [f"{side}_options={_literal(spec.options)}"] if spec.options else []
    given = [f"inputs={path(str(inputs))}"] if inputs else []
    given += [f"{name}={_literal(value)}" for name, value in options.items()]
    body = [
        "@pytest.mark.parity(",
        *(f"    {key}," for key in keys),
        ")",
        "def test_port(parity, reference_model, candidate_model):",
        f"    parity.check({', '.join(['reference_model', 'candidate_model', *given])})",
    ]
    imports = ["import pytest"]
    if any("HERE" in line for line in body):
        imports = ["from pathlib import Path", "", *imports, "", "HERE = Path(__file__).parent"]
    return "\n".join([FIRST_LINE, "", *imports, "", "", *body, ""])


def _literal(value: Any) -> str:
    return f"float({str(value)!r})" if isinstance(value, float) and value - value else ascii(value)
