"""The tokenizers of two models: what they give, and how they are set up."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ...backends.tokenizers import EVERY_FILE, Tokenizer
from ...core.settings import SettingDifference
from ...inputs.shipped import ShippedModel
from ...results import Check, Finding, Row
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..examining.pair import Models
from ..tokenizers import rehearse_tokenizer, tokenizers
from ..tokenizing.needed_texts import texts_of_the_vocabulary
from ..tokenizing.templates import other_templates
from .file_prints import compared_file
from .preprocessing import differing_settings, on_one_side
from .stage_files import without_overruled_limit
from .tally import Tally
from .tokenizer_fields import where_they_differ

_FILE, _ACCEPT = "tokenizer.json", "file:tokenizer"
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
    is_alike = differing == []
    # Only the words of its vocabulary are sure to need each of a tokenizer's merges.
    texts = [] if is_alike else _words_of(ref)
    check = tokenizers(ref, cand, texts, decodes, closely=not is_alike)
    check = without_overruled_limit(check, models)
    if name != "tokenizer":
        check = replace(check, name=name)
    elif check.differs:
        check = _as_stored(models, check, texts)
    else:
        check = _with_the_file_as_it_stands(models, check)
    if check.differs:
        tally.checks.append(_with_fields(check, models, name, differing or []))
        return
    tally.checks.append(check)
    if differing is None:
        differing = _other_templates(name, ref, cand)
    tally.gaps += [difference.as_gap() for difference in differing]


def _other_templates(name: str, ref: Any, cand: Any) -> list[SettingDifference]:
    """A tokenizer that shows no other setting may show this one, as a GGUF file's does."""
    templates = other_templates((Tokenizer("reference", ref), Tokenizer("candidate", cand)))
    return [template._replace(name=f"{name}.chat_template") for template in templates]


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
    folder = _folder_of(tokenizer, models)
    states = {compared_file(models, folder + name).state for name in EVERY_FILE}
    return states - {"absent"} == {"alike"}


def _words_of(tokenizer: Any) -> list[str]:
    return texts_of_the_vocabulary(Tokenizer("reference", tokenizer))


def _with_fields(check: Check, models: Models, name: str, loaded: list[SettingDifference]) -> Check:
    """The first finding says what to change."""
    if not check.findings:
        return check
    first, *others = check.findings
    details = *first.details, *where_they_differ(models, _folder_of(name, models), loaded)
    return replace(check, findings=(replace(first, details=details), *others))


def _folder_of(tokenizer: str, models: Models) -> str:
    return f"{tokenizer}/" if tokenizer in models[0].shipment.parts else ""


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


def _with_the_file_as_it_stands(models: Models, passed: Check) -> Check:
    """transformers rebuilds some steps of tokenizer.json, and other programs read it as it is.

    An export is made for those, so there it is a difference. A folder is the same to its own
    library, and the pass says what other programs would see.
    """
    candidate = models[1]
    finding = _in_the_stored_files(models)
    if finding is None:
        return passed
    if not candidate.shipment.is_export:
        gap = Gap(GapKind.STORED_TOKENIZER, facts=(candidate.interface.library, finding.message))
        return replace(passed, _unjudged=(*passed._unjudged, gap))
    message = f"read as it stands, it gives other ids: {finding.message}"
    finding = replace(finding, reference=_FILE, candidate=_FILE, message=message, accept=_ACCEPT)
    row = Row(_FILE, False, cause="tokenizer", detail=message)
    return replace(passed, rows=(*passed.rows, row), findings=(finding,))


def _in_the_stored_files(models: Models) -> Finding | None:
    """Of other ids, unless the candidate's file follows the reference as that is loaded."""
    if compared_file(models, _FILE).state != "unlike":
        return None
    ref, cand = (model.stored_tokenizer for model in models)
    if ref is None or cand is None:
        return None
    other_ids: list[Finding] = []
    for standard in (ref, models[0].tokenizers["tokenizer"]):
        findings = tokenizers(standard, cand, (), decodes=False, closely=False).findings
        other_ids = [finding for finding in findings if finding.candidate == "ids"]
        if not other_ids:
            return None
    return other_ids[0]
