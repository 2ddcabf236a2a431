"""Gives the zoo's pairs to `check` with no input and no `accept`, and tables its verdicts."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.faults.tables import aligned
from benchmarks.zoo.architectures import Architecture, Unfit
from benchmarks.zoo.scoring import quietly
from benchmarks.zoo.variants import VARIANTS, main_output, port_of
from pytest_parity import Parity
from pytest_parity.errors import UsageError

MIN_SAME = 0.95
VERDICTS = ("same", "unsure", "different", "refused", "crash")


@dataclass(frozen=True)
class Checked:
    architecture: str
    variant: str
    verdict: str  # one of `VERDICTS`, or "unfit"
    gaps: tuple[str, ...] = ()  # their names, such as "untried:bbox"
    report: str = ""

    @property
    def is_faulty(self) -> bool:
        return VARIANTS[self.variant].fault is not None

    @property
    def is_right(self) -> bool:
        return self.verdict in ("unfit", "different" if self.is_faulty else "same")


def is_a_pair(name: str) -> bool:
    """Other variants differ in how a model is called, which `check` decides for itself."""
    variant = VARIANTS[name]
    calls = {variant.reference.call, variant.candidate.call}
    return calls == {main_output} and not variant.padded


def check_all(
    architecture: Architecture, variants: Iterable[str], budget: int | None = None
) -> list[Checked]:
    options = {} if budget is None else {"budget": budget}
    with quietly():
        return [_checked(architecture, variant, options) for variant in variants]


def _checked(architecture: Architecture, variant: str, options: dict[str, int]) -> Checked:
    case = architecture.name, variant
    try:
        port = port_of(architecture, variant)
    except Unfit as why:
        return Checked(*case, "unfit", report=str(why))
    try:
        checks = Parity().check(port.reference, port.candidate, **options)
    except UsageError as error:
        return Checked(*case, "refused", report=str(error))
    except Exception:
        return Checked(*case, "crash", report=traceback.format_exc())
    verdict = max((check.verdict for check in checks), key=VERDICTS.index)
    gaps = tuple(gap.name for check in checks for gap in check.gaps)
    failures = [str(check) for check in checks if not check.ok]
    return Checked(*case, verdict, gaps, "\n".join(failures or [str(checks[0])]))


def tables(results: Sequence[Checked]) -> str:
    rows = [("variant", *VERDICTS)]
    for variant in VARIANTS:
        counts = Counter(result.verdict for result in results if result.variant == variant)
        if counts:
            rows.append((variant, *(str(counts[verdict]) for verdict in VERDICTS)))
    unsure = [result for result in _correct(results) if result.verdict == "unsure"]
    kinds = Counter(
        kind for result in unsure for kind in {gap.partition(":")[0] for gap in result.gaps}
    )
    by_gap = [("gap", "correct pairs"), *((kind, str(n)) for kind, n in kinds.most_common())]
    total = f"{share_same(results):.1%} of {len(_correct(results))} correct pairs are SAME"
    return f"{aligned(rows, '<>>>>>')}\n\n{aligned(by_gap, '<>')}\n\n{total}"


def _correct(results: Sequence[Checked]) -> list[Checked]:
    return [result for result in results if result.verdict != "unfit" and not result.is_faulty]


def share_same(results: Sequence[Checked]) -> float:
    verdicts = [result.verdict for result in _correct(results)]
    return verdicts.count("same") / len(verdicts) if verdicts else 1.0


def is_good_enough(results: Sequence[Checked]) -> bool:
    has_false_pass = any(result.is_faulty and result.verdict == "same" for result in results)
    return share_same(results) >= MIN_SAME and not has_false_pass
