"""Gives each placed finding its cause."""

from __future__ import annotations

from dataclasses import replace

from ..results import Finding
from ..tracing.faults import Fault
from ..tracing.search import Outcome, Search


def explain(placed: list[tuple[Fault, Finding]], search: Search, outcome: Outcome) -> list[Finding]:
    findings = []
    for fault, finding in placed:
        if fault.epsilons:
            ours, theirs = fault.epsilons
            message = f"the candidate's epsilon is {theirs:g} and the reference's {ours:g}"
            finding = replace(finding, cause="norm-epsilon", message=message)
        findings.append(finding)
    return findings
