"""Runs `bisect` on each mutant, and holds the lines that it cites against the edit."""

from __future__ import annotations

import difflib
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import transformers

from benchmarks.mutants.drawing import Mutant, Pair, mutants_of
from benchmarks.mutants.pairs import pair_named
from benchmarks.zoo.architectures import Unfit
from pytest_parity import Finding, Parity
from pytest_parity.report.faults import grouped

# Mutants of each model: those of the zoo are many, and the pairs of libraries few.
OF_THE_ZOO, ACROSS = 1, 20


@dataclass(frozen=True)
class Score:
    model: str
    kind: str  # of edit
    report: str
    seen: bool = False
    on_line: bool = False  # the first finding cites the edited line
    in_statement: bool = False  # or any line of its statement
    one_fault: bool = False  # the report has one entry
    confirmed: bool = False
    elsewhere: bool = False  # a cause is confirmed, and its lines miss the edit
    wrongly: bool = False  # a weight is confirmed to be wrong, though all were copied
    crashed: bool = False


def score_all(name: str, count: int) -> list[Score]:
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.simplefilter("ignore")
        try:
            pair = pair_named(name)
            return [_score(name, pair, m) for m in mutants_of(pair, count, name, Path(folder))]
        except Unfit:
            if "/" in name:  # these pairs are few, and known to be right
                raise
            return []


def _score(name: str, pair: Pair, mutant: Mutant) -> Score:
    edit, texts = mutant.edit, (Path(file).read_text().split("\n") for file in mutant.files)
    diff = "\n".join([*difflib.unified_diff(*texts, lineterm="", n=0)][2:])
    calls = {"ref_call": pair.ref_call, "cand_call": pair.cand_call}
    try:
        check = Parity().bisect(
            pair.reference, mutant.candidate, inputs=pair.inputs, mask=pair.mask, **calls
        )
    except Exception:
        return Score(name, edit.kind, f"{diff}\n{traceback.format_exc()}", crashed=True)

    def cites(finding: Finding, where: tuple[frozenset[int], ...]) -> bool:
        numbers = dict(zip(mutant.files, where))
        return any(line.number in numbers.get(line.file, ()) for line in finding.lines)

    first, confirmed = check.findings[:1], [each for each in check.findings if each.confirmed]
    return Score(
        name,
        edit.kind,
        f"{diff}\n{check}",
        seen=not check.ok,
        on_line=any(cites(each, edit.lines) for each in first),
        in_statement=any(cites(each, edit.statements) for each in first),
        one_fault=len(grouped(check.findings)) == 1,
        confirmed=any(each.confirmed for each in first),
        elsewhere=any(not cites(each, edit.statements) for each in confirmed),
        wrongly=any(each.cause in ("weight-differs", "weight-transposed") for each in confirmed),
    )
