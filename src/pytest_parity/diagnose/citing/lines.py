"""Chooses the few lines of each side's source that a finding cites."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ...backends.programs import SourceLine
from ...results import Line
from ...verdict.causes import Cause
from ...weights.layers.module_map import ModuleMap
from ..diff import Diff, does_arithmetic
from ..site import Site
from . import layer_calls, statements
from .citations import Citation, Citer
from .clues import TELLING, Clues
from .twins import changes_near

MAX_LINES = 6
MAX_SKIPPING = 4  # for a layer that is never called
OF_THE_REFERENCE = 0.75  # it is the candidate that will be changed
CHANGED = 1.4  # a line that the other side's copy of the file has otherwise
FIRST_OF_A_SIDE = 2  # is added, so that each side has a line however unlikely
SAME_CODE_AGAIN = 0.25  # the other side's line with the same text has said it already
LEAST_SCORE = 0.55  # a line that is less likely would only fill the list
LEAST_UNCOMPARED = 0.3  # if a side lists no operations, no line of the other is likely
# Beyond so many lines of a side, a further one is seldom the one. Only a likely one is cited.
ENOUGH = {"candidate": 4, "reference": 2}
LIKELY = 0.9
# The repair of these is made where the value is missed, which is seldom where it was lost.
_TOLD_BY_CLUES = ("mask", "missing-op", "training-mode")


class ScoredLine(NamedTuple):
    score: float
    line: Line


def lines_of(
    modules: ModuleMap,
    diff: Diff,
    repaired: Collection[int],
    cause: Cause,
    site: Site | None = None,
) -> tuple[Line, ...]:
    """The reference's and then the candidate's, each side's likeliest first.

    `repaired` are the operations, by their index, that a confirmed repair changed.
    """
    changed = [step for step in diff.cand.steps if step.op in repaired and step.inputs]
    if cause == "mask":  # it is repaired on the scores, whichever reshape last handed them on
        changed = list(filter(does_arithmetic, changed))
    cand_citer = Citer(diff.cand, diff.ref, modules.cand, modules.ref, cause)
    clues = list(Clues(modules, diff, changed, cause).citations(site))
    of_cand = [*cand_citer.citations(changed), *clues]
    of_ref = Citer(diff.ref, diff.cand, modules.ref, modules.cand, cause).citations([])
    cited = [_scored(diff.cand.label, citation, 1) for citation in of_cand]
    cited += [_scored(diff.ref.label, citation, OF_THE_REFERENCE) for citation in of_ref]
    cited += _changed_lines(modules, diff)

    chosen = _likeliest(_final_scores(cited), diff.has_both_sides)[:MAX_LINES]
    if cause != "unknown":
        concerned = {(frame.file, frame.number) for frame in cand_citer.concerned(changed)}
        if cause in _TOLD_BY_CLUES:
            telling = (clue.frame for clue in clues if clue.score >= TELLING)
            concerned.update((frame.file, frame.number) for frame in telling)
        chosen = [_marked(line, diff.cand.label, concerned) for line in chosen]
    return tuple(sorted(chosen, key=lambda line: line.side != diff.ref.label))


def lines_that_skip(module: str, modules: ModuleMap, calls: Mapping[str, int]) -> tuple[Line, ...]:
    """Those that keep the candidate from calling its port of this module of the reference."""
    frames = layer_calls.why_never_called(module, modules, calls)[:MAX_SKIPPING]
    return tuple(_line("candidate", frame) for frame in frames)


def _changed_lines(modules: ModuleMap, diff: Diff) -> Iterator[ScoredLine]:
    """The candidate's first line of each change, or the reference's for one that it lacks."""
    for change in changes_near(diff, modules.ref, modules.cand):
        label = diff.cand.label if change.cand else diff.ref.label
        first, *_ = change.cand or change.ref
        yield _scored(label, Citation(CHANGED, first), 1)


def _likeliest(scores: dict[Line, float], are_compared: bool) -> list[Line]:
    best_first = sorted(scores, key=lambda line: -scores[line])
    if not are_compared:
        return [line for line in best_first if scores[line] >= LEAST_UNCOMPARED]
    chosen: list[Line] = []
    for line in best_first:
        has_enough = sum(other.side == line.side for other in chosen) >= ENOUGH[line.side]
        if scores[line] >= (LIKELY if has_enough else LEAST_SCORE):
            chosen.append(line)
    return chosen


def _marked(line: Line, side: str, concerned: Collection[tuple[str, int]]) -> Line:
    return replace(line, concerned=line.side == side and (line.file, line.number) in concerned)


def _scored(side: str, citation: Citation, share: float) -> ScoredLine:
    return ScoredLine(citation.score * share, _line(side, citation.frame))


def _line(side: str, frame: SourceLine) -> Line:
    text = frame.text or statements.text_of(frame.file, frame.number)
    return Line(side, frame.file, frame.number, text)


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
