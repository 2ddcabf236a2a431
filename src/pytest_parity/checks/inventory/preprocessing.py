"""The tokenizers and the processors of two models: what they give, and how they are set up."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any

from ...backends import conventions
from ...backends.conventions import Slot
from ...backends.tokenizers import EVERY_FILE, Tokenizer
from ...core.settings import Difference, unequal
from ...formats.companions import Purpose, are_alike
from ...inputs.fields import FLOATS
from ...inputs.shipped import ShippedModel
from ...results import Check
from ...verdict.gaps import Gap, GapKind
from ..compare import Criteria, judge, nothing_compared
from ..tokenizers import tokenizers

# A piece of a vocabulary that is a plain word, with the mark of a space before it or none.
_WORD = re.compile(r"([\u0120\u2581]?)([A-Za-z]{2,})")
WORDS_TO_A_TEXT = 60  # under the shortest limit that a tokenizer warns of
_OF_DECODING = re.compile(r"\w+\.(decoder\.|clean_up_)")


@dataclass
class Preprocessing:
    checks: list[Check] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    acting: list[Difference] = field(default_factory=list)
    compared: set[Purpose] = field(default_factory=set)


def preprocessing(sides: tuple[ShippedModel, ShippedModel]) -> Preprocessing:
    found = Preprocessing()
    _tokenizers(sides, found)
    slots = {slot.role == "image": slot for slot in _raw_inputs(sides[0])[::-1]}
    for slot in slots.values():
        _processors(sides, slot, found)
    return found


def _raw_inputs(side: ShippedModel) -> list[Slot]:
    """Those that a processor may make of a picture or of speech, whether or not they were given."""
    return [slot for slot in side.interface.slots if slot.role in FLOATS]


def _tokenizers(sides: tuple[ShippedModel, ShippedModel], found: Preprocessing) -> None:
    ref, cand = (side.tokenizers for side in sides)
    if not (ref and cand):
        _on_one_side(sides, "tokenizer", (bool(ref), bool(cand)), found)
        return
    found.compared.add("tokenizer")
    # An exported encoder gives vectors, so nothing turns its tokens back into text.
    is_export = any(side.shipment.is_export for side in sides)
    decodes = not (is_export and any(side.interface.task == "features" for side in sides))
    for name in sorted(ref.keys() & cand.keys()):
        texts, differing = [], []
        if not _have_the_same_files(sides, name):
            settings = [side.tokenizer_settings(name) for side in sides]
            differing = _differing(name, *settings) if all(settings) else []
            differing = [each for each in differing if decodes or not _OF_DECODING.match(each.name)]
            # Only the words of its vocabulary are sure to need each of a tokenizer's merges.
            if differing or not all(settings):
                texts = _words_of(ref[name])
        check = tokenizers(ref[name], cand[name], texts, decodes)
        if check.differs and name == "tokenizer":
            check = _as_stored(sides, check, texts)
        found.checks.append(check if name == "tokenizer" else replace(check, name=name))
        if not check.differs:
            found.gaps += [difference.as_gap() for difference in differing]
        if not check.differs and sides[1].shipment.is_export:
            found.gaps += _in_the_exported_file(sides)


def _have_the_same_files(sides: tuple[ShippedModel, ShippedModel], tokenizer: str) -> bool:
    """Two releases may build other steps from the same files, and only texts can judge that."""
    if sides[0].interface.library != sides[1].interface.library:
        return False
    if sides[0].shipment.address == sides[1].shipment.address:
        return bool(sides[0].shipment.address)
    folder = f"{tokenizer}/" if tokenizer in sides[0].shipment.parts else ""
    files = [(sides[0].file(folder + name), sides[1].file(folder + name)) for name in EVERY_FILE]
    return any(map(any, files)) and all(are_alike(a, b) if a and b else a == b for a, b in files)


def _words_of(tokenizer: Any) -> list[str]:
    pieces = sorted(Tokenizer("reference", tokenizer).vocabulary() or ())
    matches = filter(None, map(_WORD.fullmatch, pieces))
    words = [f" {match[2]}" if match[1] else f"\n{match[2]}" for match in matches]
    starts = range(0, len(words), WORDS_TO_A_TEXT)
    return ["".join(words[start : start + WORDS_TO_A_TEXT]) for start in starts]


def _as_stored(sides: tuple[ShippedModel, ShippedModel], failed: Check, texts: list[str]) -> Check:
    """A library may depart from its own file, which a port to another library then follows."""
    reference, candidate = sides
    if reference.interface.library == candidate.interface.library:
        return failed
    stored = reference.function(conventions.stored_tokenizer)(reference.model)
    if stored is None:
        return failed
    check = tokenizers(stored, candidate.tokenizers["tokenizer"], texts)
    if check.differs:
        return failed
    facts = reference.interface.library, failed.findings[0].message
    return replace(check, _unjudged=(Gap(GapKind.LIBRARY_TOKENIZER, facts=facts),))


def _in_the_exported_file(sides: tuple[ShippedModel, ShippedModel]) -> list[Gap]:
    """An export's users read its tokenizer.json as it is, and transformers rebuilds its steps."""
    files = [side.file("tokenizer.json") for side in sides]
    if not (files[0] and files[1]) or are_alike(files[0], files[1]):
        return []
    ref, cand = (side.function(conventions.stored_tokenizer)(side.model) for side in sides)
    if ref is None or cand is None:
        return []
    for standard in (ref, sides[0].tokenizers["tokenizer"]):
        findings = tokenizers(standard, cand, (), decodes=False).findings
        other_ids = [finding.message for finding in findings if finding.candidate == "ids"]
        if not other_ids:
            return []
    return [Gap(GapKind.FILE, "tokenizer", facts=("tokenizer.json", f" ({other_ids[0]})"))]


def _processors(sides: tuple[ShippedModel, ShippedModel], slot: Slot, found: Preprocessing) -> None:
    ref, cand = (side.preprocess(slot) for side in sides)
    if not (ref and cand):
        _on_one_side(sides, "processor", (bool(ref), bool(cand)), found)
        return
    check = judge("processor", "compare", ref, cand, Criteria())
    found.checks.append(check)
    settings = [side.preprocessor_settings(slot) for side in sides]
    if settings[0].keys() == settings[1].keys():
        found.compared.add("processor")
    for name in sorted(settings[0].keys() & settings[1].keys()):
        for difference in _differing(name, settings[0][name], settings[1][name]):
            # Each side is told that the speech is at its own rate, so no run can show this.
            if difference.name.endswith(".sampling_rate"):
                found.acting.append(difference)
            else:
                found.gaps.append(difference.as_gap())


def _differing(holder: str, ref: dict[str, Any], cand: dict[str, Any]) -> list[Difference]:
    """But for a field that one side lacks, and that is empty or off on the other."""
    stated = (each for each in unequal(ref, cand) if each.ref or each.cand or None not in each)
    return [each._replace(name=f"{holder}.{each.name}") for each in stated]


def _on_one_side(
    sides: tuple[ShippedModel, ShippedModel],
    part: Purpose,
    works: tuple[bool, bool],
    found: Preprocessing,
) -> None:
    """Between two folders, the files of a part that is not `compared` are then compared."""
    reference, candidate = sides
    broken = [side for side in sides if part in side.broken]
    same_library = reference.interface.library == candidate.interface.library
    if works[0] and broken and same_library:
        why = f"the {candidate.label}'s {part} does not load: {candidate.broken[part]}"
        row, finding = nothing_compared(why)
        found.checks.append(Check(part, "compare", (row,), (finding,)))
        found.compared.add(part)
    elif broken and any(works):
        found.gaps.append(Gap(GapKind.BROKEN, part, broken[0].label, (broken[0].broken[part],)))
        found.compared.add(part)
    elif broken:
        found.gaps.append(Gap(GapKind.NEITHER_LOADS, part, facts=(broken[0].broken[part],)))
    elif any(works) and not all(side.shipment.address for side in sides):
        owner = reference if works[0] else candidate
        found.gaps.append(Gap(GapKind.NO_SUCH_THING, part, owner.label, (f"a {part}",)))
