"""What the parts of the inventory have found so far. Each of them adds to it."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...core.settings import SettingDifference
from ...formats.companions import Purpose
from ...results import Check
from ...verdict.gaps import Gap


@dataclass
class Tally:
    checks: list[Check] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    acting: list[SettingDifference] = field(default_factory=list)  # settings that a library acts on
    has_rewritten_weights: bool = False  # they differ though the runs agree, as if folded
    compared: set[Purpose] = field(default_factory=set)  # the files that were loaded, and judged so
    unrecorded: list[str] = field(default_factory=list)  # the parts that a recording lacks
