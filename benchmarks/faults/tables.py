"""The benchmark's two tables."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from benchmarks.faults.scoring import Score


def summary(tools: Mapping[str, Sequence[Score]]) -> str:
    """A row for each tool, over the cases that it could run."""
    rows = [("", "false alarms", "faults seen", "faults placed", "extra findings", "time")]
    for tool, scores in tools.items():
        correct = [score for score in scores if not score.case.faults]
        faulty = [score for score in scores if score.case.faults]
        faults = sum(len(score.case.faults) for score in faulty)
        rows.append(
            (
                tool,
                _share(sum(score.false_alarm for score in correct), len(correct)),
                _share(sum(score.seen for score in faulty), faults),
                _share(sum(len(score.placed) for score in faulty), faults),
                str(sum(len(score.extra) for score in faulty)),
                f"{sum(score.seconds for score in scores):.0f} s",
            )
        )
    return aligned(rows, "<>>>>>")


def confusion(scores: Sequence[Score]) -> str:
    """For each planted cause, what it was called. A fault that was not placed is not right."""
    planted, right, confirmed = Counter(), Counter(), Counter()
    otherwise: dict[str, Counter] = defaultdict(Counter)
    confirmed_wrongly = 0
    for score in scores:
        planted.update(fault.causes[0] for fault in score.case.faults)
        for fault in score.missed:
            otherwise[fault.causes[0]]["not placed"] += 1
        for fault, claim in score.placed:
            cause = fault.causes[0]
            if claim.cause in fault.causes:
                right[cause] += 1
                confirmed[cause] += claim.confirmed
            else:
                otherwise[cause][claim.cause + (" (confirmed)" if claim.confirmed else "")] += 1
                confirmed_wrongly += claim.confirmed

    rows = [("planted cause", "faults", "right", "confirmed", "called instead")]
    for cause in sorted(planted):
        others = ", ".join(f"{name} {count}" for name, count in otherwise[cause].most_common())
        rows.append((cause, str(planted[cause]), str(right[cause]), str(confirmed[cause]), others))
    return (
        f"{aligned(rows, '<>>><')}\n\ncauses right: {_share(right.total(), planted.total())}; "
        f"confirmed wrongly: {confirmed_wrongly}"
    )


def _share(count: int, total: int) -> str:
    return f"{count}/{total} ({count / total:.0%})" if total else "-"


def aligned(rows: Sequence[Sequence[str]], sides: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in rows)
