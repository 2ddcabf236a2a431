"""The stored outcomes: a file for each part, with a line for each case."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from benchmarks.score import parts
from benchmarks.score.outcomes import Outcome

FOLDER = Path(__file__).with_name("expected")


def read(part: str) -> dict[str, Outcome]:
    if part == "faults":
        return parts.named(part).read_golden()
    path = FOLDER / f"{part}.json"
    if not path.exists():
        return {}
    return {case: Outcome(**fields) for case, fields in json.loads(path.read_text()).items()}


def update(part: str, outcomes: Mapping[str, Outcome]) -> None:
    """The cases that did not run keep their lines, so the samples of several seeds add up."""
    if part == "faults":
        parts.named(part).update_golden(outcomes)
        return
    merged = {**read(part), **outcomes}
    lines = [
        f"{json.dumps(case)}: {json.dumps(merged[case].as_stored())}" for case in sorted(merged)
    ]
    (FOLDER / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
