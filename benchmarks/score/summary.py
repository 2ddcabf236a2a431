"""Holds a part's outcomes against the stored ones, and words the result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.faults.tables import aligned
from benchmarks.score.outcomes import Outcome, Trend, trend


@dataclass(frozen=True)
class Scored:
    part: str
    case: str
    stored: Outcome | None
    now: Outcome

    @property
    def trend(self) -> Trend:
        return trend(self.stored, self.now)

    @property
    def is_news(self) -> bool:
        if self.trend is Trend.NEW:
            return bool(self.now.flaws)
        return self.trend is not Trend.SAME

    def __str__(self) -> str:
        lines = [f"{self.trend.value}: {self.part} {self.case}"]
        if self.stored is not None:
            lines.append(f"  was {self.stored}")
        lines.append(f"  now {self.now}")
        return "\n".join(lines)


def progress(part: str, scores: Sequence[Scored], seconds: float) -> str:
    failed = sum(score.trend.fails for score in scores)
    return f"{part}: {len(scores)} cases, {failed} worse or changed, {seconds:.0f} s of CPU"


def report(scores: Sequence[Scored], cpu_seconds: dict[str, float]) -> str:
    sections = [
        "\n".join(map(str, _news(scores))),
        _table(scores, cpu_seconds),
        _run_totals(scores),
    ]
    return "\n\n".join(section for section in sections if section)


def _news(scores: Sequence[Scored]) -> list[Scored]:
    """The worst come last, where a long output ends."""
    order = list(reversed(Trend))
    changed = [score for score in scores if score.is_news]
    return sorted(changed, key=lambda score: order.index(score.trend))


def _table(scores: Sequence[Scored], cpu_seconds: dict[str, float]) -> str:
    rows = [("part", "cases", *(kind.value.lower() for kind in Trend), "CPU s", "cases with flaws")]
    for part, seconds in cpu_seconds.items():
        of_part = [score for score in scores if score.part == part]
        rows.append((part, *_counts(of_part), f"{seconds:.0f}", _flaws(of_part)))
    rows.append(("all", *_counts(scores), f"{sum(cpu_seconds.values()):.0f}", ""))
    return aligned(rows, "<>" + ">" * len(Trend) + "><")


def _counts(scores: Sequence[Scored]) -> list[str]:
    trends = Counter(score.trend for score in scores)
    return [str(len(scores)), *(str(trends[kind]) for kind in Trend)]


def _flaws(scores: Sequence[Scored]) -> str:
    counts: Counter[str] = Counter()
    for score in scores:
        counts.update(set(score.now.flaws))
    return ", ".join(f"{counts[flaw]} {flaw}" for flaw in sorted(counts))


def _run_totals(scores: Sequence[Scored]) -> str:
    """Of the cases that have a count both stored and now, so that the two totals compare."""
    counted = [score for score in scores if score.now.runs and score.stored and score.stored.runs]
    if not counted:
        return ""
    stored = _total(score.stored for score in counted)
    now = _total(score.now for score in counted)
    return f"runs of the models in {len(counted)} pairs: {stored} stored, {now} now"


def _total(outcomes: Iterable[Outcome]) -> int:
    return sum(sum(outcome.runs.values()) for outcome in outcomes)
