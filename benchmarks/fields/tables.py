"""What the benchmark prints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from benchmarks.fields.changes import Change
from benchmarks.fields.oracle.effects import Answer, Effect
from benchmarks.fields.scoring import DIFFERENT, SAME, UNSURE, Score, mattering, untold

TOTAL = "total"
LONGEST_VALUE = 60
HEADINGS = [
    *("matter", "exit 0", "exit 1", "exit 2", "named"),
    *("break", "exit 0"),
    *("harmless", "exit 0"),
]


def effect_table(changes: Sequence[Change], answers: Sequence[Answer]) -> str:
    counts: dict[str, Counter] = {}
    for change, answer in zip(changes, answers):
        counts.setdefault(change.model, Counter())[answer.effect] += 1
    counts[TOTAL] = Counter(answer.effect for answer in answers)
    rows = {name: [own[effect] for effect in Effect] for name, own in counts.items()}
    return _table([effect.value for effect in Effect], rows)


def score_table(scores: Sequence[Score]) -> str:
    groups: dict[str, list[Score]] = {}
    for score in scores:
        groups.setdefault(score.change.model, []).append(score)
    groups[TOTAL] = list(scores)
    return _table(HEADINGS, {name: _counts(own) for name, own in groups.items()})


def told_line(scores: Sequence[Score]) -> str:
    total = len(mattering(scores))
    told = total - len(untold(scores))
    share = f" ({told / total:.1%})" if total else ""
    return f"Of {total} changes that matter, {told}{share} are DIFFERENT and name the field"


def effect_line(change: Change, answer: Answer) -> str:
    values = f"{_shortened(change.old)} -> {_shortened(change.new)}"
    line = f"{change.model}  {change.file}  {change.field}: {values}  {answer.effect.value}"
    if answer.evidence:
        line += f" ({answer.evidence})"
    return line


def miss_lines(score: Score) -> str:
    first_line = score.verdict.report.strip().partition("\n")[0]
    return f"{effect_line(score.change, score.answer)}\n    exit {score.verdict.code}: {first_line}"


def _counts(scores: Sequence[Score]) -> list[int]:
    exits = {effect: Counter() for effect in Effect}
    for score in scores:
        exits[score.answer.effect][score.verdict.code] += 1
    matter, breaks, harmless = exits[Effect.MATTERS], exits[Effect.BREAKS], exits[Effect.HARMLESS]
    named = [score for score in mattering(scores) if score.is_told]
    return [
        *(matter.total(), matter[SAME], matter[DIFFERENT], matter[UNSURE], len(named)),
        *(breaks.total(), breaks[SAME]),
        *(harmless.total(), harmless[SAME]),
    ]


def _table(headings: Sequence[str], rows: dict[str, list[int]]) -> str:
    width = max(map(len, rows))
    lines = []
    for name, cells in {"": headings, **rows}.items():
        lines.append(name.ljust(width) + "".join(f"{cell:>10}" for cell in cells))
    return "\n".join(lines)


def _shortened(value: str) -> str:
    if len(value) <= LONGEST_VALUE:
        return value
    return f"{value[:LONGEST_VALUE]}..."
