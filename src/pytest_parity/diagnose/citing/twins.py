"""What differs between two copies of one file, as a fork or two releases give the two sides."""

from __future__ import annotations

import difflib
import linecache
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ...backends.programs import SourceLine
from ...backends.recording import is_stock
from ...core.modules import Inventory
from ..diff import Diff, PairedSteps
from . import statements

# Two files with fewer lines in common only share their name.
LEAST_SHARED = 0.5
# With more changes near the fault than this, they say no more than the values do.
MAX_CHANGES = 4


class Change(NamedTuple):
    """Lines that differ. One side has none if the other's were added."""

    ref: tuple[SourceLine, ...]
    cand: tuple[SourceLine, ...]


def changes_near(diff: Diff, ref: Inventory, cand: Inventory) -> list[Change]:
    """All of them if they are few, or else those in the classes and the functions at the fault."""
    ref_files, cand_files = _files(diff.ref, ref), _files(diff.cand, cand)
    changes: list[Change] = []
    for name, cand_file in cand_files.items():
        if ref_files.get(name, cand_file) != cand_file:
            changes += _changes(ref_files[name], cand_file)
    if len(changes) > MAX_CHANGES:
        near = _definitions_at_the_fault(diff.ref) | _definitions_at_the_fault(diff.cand)
        changes = [
            change
            for change in changes
            if not near.isdisjoint(map(_definition_of, change.ref + change.cand))
        ]
    return changes if len(changes) <= MAX_CHANGES else []


def _files(side: PairedSteps, model: Inventory) -> dict[str, str]:
    """Its Python files, by their names."""
    files = {frame.file for step in side.steps for frame in step.stack}
    files.update((layer.source or "").rpartition(":")[0] for layer in model.layers)
    own = sorted(file for file in files if file.endswith(".py") and not is_stock(file))
    return {os.path.basename(file): file for file in own}


def _definitions_at_the_fault(side: PairedSteps) -> set[tuple[str, int]]:
    return {_definition_of(frame) for step in side.at(side.suspects) for frame in step.stack[:2]}


def _definition_of(line: SourceLine) -> tuple[str, int]:
    return line.file, statements.outermost_start(line.file, line.number)


def _changes(ref_file: str, cand_file: str) -> Iterator[Change]:
    ref_text, cand_text = ("".join(linecache.getlines(file)) for file in (ref_file, cand_file))
    for ref_numbers, cand_numbers in _differing_lines(ref_text, cand_text):
        yield Change(
            tuple(SourceLine(ref_file, number) for number in ref_numbers),
            tuple(SourceLine(cand_file, number) for number in cand_numbers),
        )


@lru_cache(maxsize=8)
def _differing_lines(ref_text: str, cand_text: str) -> list[tuple[list[int], list[int]]]:
    ref, cand = _code_lines(ref_text), _code_lines(cand_text)
    matcher = difflib.SequenceMatcher(None, list(ref.values()), list(cand.values()))
    if matcher.ratio() < LEAST_SHARED:
        return []
    return [
        (list(ref)[ref_start:ref_stop], list(cand)[cand_start:cand_stop])
        for kind, ref_start, ref_stop, cand_start, cand_stop in matcher.get_opcodes()
        if kind != "equal"
    ]


def _code_lines(text: str) -> dict[int, str]:
    """By number, without the comments, and the imports that a moved file must write otherwise."""
    lines = enumerate((line.partition("  #")[0].strip() for line in text.split("\n")), 1)
    return {n: line for n, line in lines if line and not line.startswith(("#", "from ", "import "))}
