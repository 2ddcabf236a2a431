"""Runs `bisect` on a case, and holds its findings against the known answer."""

from __future__ import annotations

import re
from collections import Counter

from benchmarks.independent.case import Case, Fault
from pytest_parity import Check, Finding, Parity

WEIGHTS = {"weight", "bias", "gain", "kernel", "recurrent_kernel", "moving_mean", "moving_variance"}


def bisected(case: Case) -> Check:
    return Parity().bisect(
        case.reference,
        case.candidate,
        inputs=case.inputs,
        ref_call=case.ref_call,
        cand_call=case.cand_call,
        mask=case.mask,
    )


def is_at(finding: Finding, fault: Fault) -> bool:
    """A torch place is a whole path and a Keras place its last part. Either may end in a weight."""
    if finding.candidate is None:
        return False
    parts = re.split(r"[./]", finding.candidate)
    if parts[-1] in WEIGHTS and len(parts) > 1:
        parts.pop()
    return ".".join(parts) in fault.places or parts[-1] in fault.places


def tally(case: Case, check: Check) -> Counter[str]:
    """The first fault is placed only if the first finding is at it."""
    if not case.faults:
        return Counter(correct=1, alarms=int(not check.ok))
    counts = Counter(faulty=1, faults=len(case.faults), seen=int(not check.ok))
    for fault in case.faults:
        finding = next((finding for finding in check.findings if is_at(finding, fault)), None)
        if finding is None:
            continue
        if fault is not case.faults[0] or finding is check.findings[0]:
            counts["placed"] += 1
        if finding.cause in fault.causes:
            counts["named"] += 1
        elif finding.confirmed:
            counts["confirmed wrongly"] += 1
    for finding in check.findings:
        if not any(is_at(finding, fault) for fault in case.faults):
            counts["extra"] += 1
            counts["confirmed wrongly"] += finding.confirmed
    return +counts


def flaws_of(counts: Counter[str]) -> list[str]:
    """In the words of `benchmarks.score`. There is one for each extra finding."""
    amounts = {
        "crash": counts["crashes"],
        "false alarm": counts["alarms"],
        "false pass": counts["faulty"] - counts["seen"],
        "misplaced": counts["faults"] - counts["placed"],
        "not named": counts["faults"] - counts["named"],
        "confirmed wrongly": counts["confirmed wrongly"],
        "extra": counts["extra"],
    }
    return list(Counter(amounts).elements())


def summary(total: Counter[str]) -> str:
    return (
        f"{total['alarms']}/{total['correct']} false alarms, "
        f"{total['seen']}/{total['faulty']} seen, {total['placed']}/{total['faults']} placed, "
        f"{total['named']} named, {total['extra']} extra, "
        f"{total['confirmed wrongly']} confirmed wrongly, {total['crashes']} crashes"
    )
