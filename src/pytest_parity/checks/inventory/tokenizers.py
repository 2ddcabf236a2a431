"""The tokenizers of two models: what they give, and how they are set up."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ...backends.tokenizers import EVERY_FILE, Tokenizer
from ...core.settings import SettingDifference
from ...inputs.shipped import ShippedModel
from ...results import Check
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..examining.pair import Models
from ..tokenizers import rehearse_tokenizer, tokenizers
from .file_prints import compared_file
from .preprocessing import differing_settings, on_one_side
from .stage_files import without_overruled_limit
from .tally import Tally

# A piece of a vocabulary that is a plain word, with the mark of a space before it or none.
_WORD = re.compile(r"([\u0120\u2581]?)([A-Za-z]{2,})")
WORDS_TO_A_TEXT = 60  # under the shortest limit that a tokenizer warns of
_OF_DECODING = re.compile(r"\w+\.(decoder\.|clean_up_)")


def compare_tokenizers(models: Models, tally: Tally) -> None:
    with models[0].archive.asking():
        _tokenizers(models, tally)


def rehearse_tokenizers(reference: ShippedModel) -> None:
    """What a recording is asked about a port whose tokenizer differs."""
    with reference.archive.asking():
        for name, tokenizer in reference.tokenizers.items():
            reference.tokenizer_settings(name)
            rehearse_tokenizer(tokenizer, _words_of(tokenizer))
        if reference.tokenizers and reference.stored_tokenizer is not None:
            rehearse_tokenizer(reference.stored_tokenizer, [])


def _tokenizers(models: Models, tally: Tally) -> None:
    ref, cand = (model.tokenizers for model in models)
    if not (ref and cand):
        on_one_side(models, "tokenizer", (bool(ref), bool(cand)), tally)
        return
    for name in sorted(ref.keys() & cand.keys()):
        _tokenizer(models, name, tally)
    tally.compared.add("tokenizer")


def _tokenizer(models: Models, name: str, tally: Tally) -> None:
    ref, cand = (model.tokenizers[name] for model in models)
    decodes = _is_decoded(models)
    differing = [] if _have_the_same_files(models, name) else _other_settings(models, name, decodes)
    # Only the words of its vocabulary are sure to need each of a tokenizer's merges.
    texts = [] if differing == [] else _words_of(ref)
    check = without_overruled_limit(tokenizers(ref, cand, texts, decodes), models)
    if name != "tokenizer":
        check = replace(check, name=name)
    elif check.differs:
        check = _as_stored(models, check, texts)
    tally.checks.append(check)
    if check.differs:
        return
    tally.gaps += [difference.as_gap() for difference in differing or ()]
    if models[1].shipment.is_export:
        tally.gaps += _in_the_exported_file(models)


def _is_decoded(models: Models) -> bool:
    """An exported encoder gives vectors, so nothing turns its tokens back into text."""
    is_export = any(model.shipment.is_export for model in models)
    return not (is_export and any(model.interface.task == "features" for model in models))


def _other_settings(models: Models, name: str, decodes: bool) -> list[SettingDifference] | None:
    """None if a tokenizer does not show its settings."""
    ref, cand = (model.tokenizer_settings(name) for model in models)
    if not (ref and cand):
        return None
    differing = differing_settings(name, ref, cand)
    return [setting for setting in differing if decodes or not _OF_DECODING.match(setting.name)]


def _have_the_same_files(models: Models, tokenizer: str) -> bool:
    """Two releases may build other steps from the same files, and only texts can judge that."""
    reference, candidate = models
    if reference.interface.library != candidate.interface.library:
        return False
    if reference.shipment.address == candidate.shipment.address:
        return bool(reference.shipment.address)
    folder = f"{tokenizer}/" if tokenizer in reference.shipment.parts else ""
    states = {compared_file(models, folder + name).state for name in EVERY_FILE}
    return states - {"absent"} == {"alike"}


def _words_of(tokenizer: Any) -> list[str]:
    pieces = sorted(Tokenizer("reference", tokenizer).vocabulary() or ())
    matches = filter(None, map(_WORD.fullmatch, pieces))
    words = [f" {match[2]}" if match[1] else f"\n{match[2]}" for match in matches]
    starts = range(0, len(words), WORDS_TO_A_TEXT)
    return ["".join(words[start : start + WORDS_TO_A_TEXT]) for start in starts]


def _as_stored(models: Models, failed: Check, texts: list[str]) -> Check:
    """A library may depart from its own file, which a port to another library then follows."""
    reference, candidate = models
    if reference.interface.library == candidate.interface.library:
        return failed
    stored = reference.stored_tokenizer
    if stored is None:
        return failed
    check = tokenizers(stored, candidate.tokenizers["tokenizer"], texts)
    if check.differs:
        return failed
    facts = reference.interface.library, failed.findings[0].message
    return replace(check, _unjudged=(Gap(GapKind.LIBRARY_TOKENIZER, facts=facts),))


def _in_the_exported_file(models: Models) -> list[Gap]:
    """An export's users read its tokenizer.json as it is, and transformers rebuilds its steps."""
    if compared_file(models, "tokenizer.json").state != "unlike":
        return []
    ref, cand = (model.stored_tokenizer for model in models)
    if ref is None or cand is None:
        return []
    for standard in (ref, models[0].tokenizers["tokenizer"]):
        findings = tokenizers(standard, cand, (), decodes=False).findings
        other_ids = [finding.message for finding in findings if finding.candidate == "ids"]
        if not other_ids:
            return []
    return [Gap(GapKind.FILE, "tokenizer", facts=("tokenizer.json", f" ({other_ids[0]})"))]
