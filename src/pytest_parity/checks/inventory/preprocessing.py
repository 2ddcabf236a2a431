"""What the comparisons of tokenizers and of processors have in common."""

from __future__ import annotations

from typing import Any

from ...backends.templates import are_one_program
from ...core.settings import SettingDifference, unequal
from ...formats.companions import Purpose
from ...results import Check
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..compare import nothing_compared
from ..examining.pair import Models
from .tally import Tally


def differing_settings(
    holder: str, ref: dict[str, Any], cand: dict[str, Any]
) -> list[SettingDifference]:
    """But for a field that one side lacks, and that is empty or off on the other."""
    differences = []
    for setting in unequal(ref, cand):
        if setting.name == "chat_template" and are_one_program(setting.ref, setting.cand):
            continue
        is_lacking = setting.ref is None or setting.cand is None
        if setting.ref or setting.cand or not is_lacking:
            differences.append(setting._replace(name=f"{holder}.{setting.name}"))
    return differences


def on_one_side(models: Models, part: Purpose, works: tuple[bool, bool], tally: Tally) -> None:
    """Between two folders, the files of a part that is not `compared` are then compared."""
    reference, candidate = models
    broken = [model for model in models if part in model.broken]
    same_library = reference.interface.library == candidate.interface.library
    if works[0] and broken and same_library:
        why = f"the {candidate.label}'s {part} does not load: {candidate.broken[part]}"
        row, finding = nothing_compared(why)
        tally.checks.append(Check(part, "compare", (row,), (finding,)))
        tally.compared.add(part)
    elif broken and any(works):
        tally.gaps.append(Gap(GapKind.BROKEN, part, broken[0].label, (broken[0].broken[part],)))
        tally.compared.add(part)
    elif broken:
        tally.gaps.append(Gap(GapKind.NEITHER_LOADS, part, facts=(broken[0].broken[part],)))
    elif any(works) and not all(model.shipment.address for model in models):
        owner = reference if works[0] else candidate
        tally.gaps.append(Gap(GapKind.NO_SUCH_THING, part, owner.label, (f"a {part}",)))
