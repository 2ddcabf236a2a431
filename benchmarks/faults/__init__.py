"""Ports with known answers: correct ones that tempt a false alarm, and ones with planted faults."""

from benchmarks.faults.case import Case, Fault, Port
from benchmarks.faults.families import cases, family_names
from benchmarks.faults.scoring import Score, score

__all__ = ["Case", "Fault", "Port", "Score", "cases", "family_names", "score"]
