"""Chooses the few lines of each side's source that a finding cites."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..results import Line
from ..verdict.causes import Cause
from ..weights.layers.module_map import ModuleMap
from . import statements
from .citations import Citation, Citer
from .diff import Diff
from .twins import changes_near

MAX_LINES = 6
OF_THE_REFERENCE = 0.75  # it is the candidate that will be changed
CHANGED = 1.2  # a line that the other side's copy of the file has otherwise
FIRST_OF_A_SIDE = 2  # is added, so that each side has a line however unlikely
SAME_CODE_AGAIN = 0.25  # the other side's line with the same text has said it already
LEAST_SCORE = 0.3  # a line that is less likely would only fill the list


class ScoredLine(NamedTuple):
    score: float
    line: Line


def lines_of(
    modules: ModuleMap, diff: Diff, repaired: Collection[int], cause: Cause
) -> tuple[Line, ...]:
    """The reference's and then the candidate's, each side's likeliest first.

    `repaired` are the operations, by their index, that a confirmed repair changed.
    """
    changed = [step for step in diff.cand.steps if step.op in repaired and step.inputs]
    cand_citer = Citer(diff.cand, diff.ref, modules.cand, cause)
    of_cand = cand_citer.citations(changed)
    of_ref = Citer(diff.ref, diff.cand, modules.ref, cause).citations([])
    cited = [_scored(diff.cand.label, citation, 1) for citation in of_cand]
    cited += [_scored(diff.ref.label, citation, OF_THE_REFERENCE) for citation in of_ref]
    cited += _changed_lines(modules, diff)

    scores = _final_scores(cited)
    likely = [line for line, score in scores.items() if score >= LEAST_SCORE]
    chosen = sorted(likely, key=lambda line: -scores[line])[:MAX_LINES]
    if cause != "unknown":
        concerned = {(frame.file, frame.number) for frame in cand_citer.concerned(changed)}
        chosen = [_marked(line, diff.cand.label, concerned) for line in chosen]
    return tuple(sorted(chosen, key=lambda line: line.side != diff.ref.label))


def _changed_lines(modules: ModuleMap, diff: Diff) -> Iterator[ScoredLine]:
    """The candidate's first line of each change, or the reference's for one that it lacks."""
    for change in changes_near(diff, modules.ref, modules.cand):
        label = diff.cand.label if change.cand else diff.ref.label
        first, *_ = change.cand or change.ref
        yield _scored(label, Citation(CHANGED, first), 1)


def _marked(line: Line, side: str, concerned: Collection[tuple[str, int]]) -> Line:
    return replace(line, concerned=line.side == side and (line.file, line.number) in concerned)


def _scored(side: str, citation: Citation, share: float) -> ScoredLine:
    frame = citation.frame
    text = frame.text or statements.text_of(frame.file, frame.number)
    return ScoredLine(citation.score * share, Line(side, frame.file, frame.number, text))


def _final_scores(cited: list[ScoredLine]) -> dict[Line, float]:
    """Each line once, by its best citation."""
    scores: dict[Line, float] = {}
    for score, line in sorted(cited, key=lambda scored: -scored.score):
        in_a_decorator = "*args" in line.text
        if line in scores or in_a_decorator:
            continue
        if all(better.side != line.side for better in scores):
            score += FIRST_OF_A_SIDE
        elif any(better.text == line.text and better.side != line.side for better in scores):
            score *= SAME_CODE_AGAIN
        scores[line] = score
    return scores
