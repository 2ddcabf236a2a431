"""The settings in which two models differ: those that act, the harmless ones, and the rest."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ...backends.shipments import Code
from ...core.deployed import deployed_differences
from ...core.settings import (
    SettingDifference,
    differences,
    is_length,
    is_switched_off,
    lone_fields,
    unequal,
)
from ...inputs.shipped import ShippedModel
from ...phrases import listed
from ...results import Check, Finding, Row
from ...verdict.gaps import Gap, accept_name
from ...verdict.kinds import GapKind
from ..examining.examination import Examination
from ..examining.pair import Models, Pair
from ..examining.spare_rows import counts_spare_rows
from .precision import have_one_checkpoint, recast

NAME = "settings"
# These act only on values beyond them, which no input need have brought about.
_CEILING = re.compile(r"clip|clamp|(^|_)limit")
# A tower counts its lengths in pixels or frames, so no number of tokens passes them.
_OF_A_TOWER = re.compile(r"(vision|visual|image|audio|speech)\w*\.")
_FACTOR = re.compile(r"scal|multiplier")
_INNER_CONFIG = re.compile(r".*config|encoder|decoder")


def acting_differences(models: Models) -> list[SettingDifference]:
    """In the settings that a library is known to act on, though no run of the model shows them."""
    ref, cand = models
    found = list(deployed_differences(ref.shipment.deployed, cand.shipment.deployed))
    # Where only the first blocks were loaded, the configs themselves no longer show this.
    for name in sorted(ref.loading.depths.keys() & cand.loading.depths.keys()):
        depth = SettingDifference(name, ref.loading.depths[name], cand.loading.depths[name])
        if depth.is_real:
            found.append(depth)
    return [*found, *recast(models), *_other_classes(models), *_renumbered_labels(models, found)]


def as_other_classes(models: Models) -> Check | None:
    """For two that cannot be run alike. Nothing was compared, so this cannot be accepted."""
    differing = list(_other_classes(models)) or _with_other_inputs(models)
    if not differing:
        return None
    check = settings_check(differing)
    return replace(check, findings=tuple(replace(f, accept="") for f in check.findings))


def _with_other_inputs(models: Models) -> list[SettingDifference]:
    """Of one class, whose config makes it take other inputs, as with no decoder."""
    ref, cand = (model.interface for model in models)
    classes = ref.settings.get("architectures")
    if not classes or classes != cand.settings.get("architectures") or ref.library != cand.library:
        return []
    ref_inputs, cand_inputs = ({slot.name for slot in side.slots} for side in (ref, cand))
    return differences(ref.settings, cand.settings) if ref_inputs != cand_inputs else []


def _other_classes(models: Models) -> Iterator[SettingDifference]:
    """One checkpoint, loaded for two tasks. A port that was saved with no head is no such case."""
    ref, cand = (model.interface for model in models)
    named = (interface.settings.get("architectures") for interface in (ref, cand))
    classes = SettingDifference("architectures", *named)
    if not (classes.ref and classes.cand and classes.is_real) or ref.task == cand.task:
        return
    if have_one_checkpoint(models):
        yield classes


def _renumbered_labels(
    models: Models, known: list[SettingDifference]
) -> Iterator[SettingDifference]:
    """The programs that use a classifier look up a label's score by `label2id`."""
    if all(map(_label_numbers, models)):
        yield from _numbers_of_labels(models, {difference.name for difference in known})


def settings_check(acting: list[SettingDifference]) -> Check:
    rows, findings = [], []
    for difference in acting:
        name, message = difference.name, difference.in_words
        rows.append(Row(name, False, cause="setting", detail=message))
        accept = accept_name("setting", name)
        findings.append(Finding(name, name, "setting", message=message, accept=accept))
    return Check(NAME, NAME, tuple(rows), tuple(findings))


def setting_gaps(
    examination: Examination, acting: Iterable[SettingDifference], folded: bool
) -> Iterator[Gap]:
    """`folded` says that some weights differ though the runs agree, as when they hold a scale."""
    known = {difference.name for difference in acting}
    harmless = []
    for difference in _in_labels(examination, known):
        yield difference.as_gap()
    for difference in _in_the_configs(examination.pair, known):
        is_of_spare_rows = counts_spare_rows(difference.name, examination.pair)
        if is_of_spare_rows or _is_harmless(difference, examination, folded):
            harmless.append(difference.name)
        else:
            yield difference.as_gap()
    if harmless:
        yield Gap(GapKind.HARMLESS_SETTING, facts=(listed(harmless),))


def _in_the_configs(pair: Pair, known: set[str]) -> list[SettingDifference]:
    ref, cand = (model.interface.settings for model in pair.models)
    if not (ref and cand):
        return []
    shared = [difference for difference in differences(ref, cand) if difference.name not in known]
    return [*shared, *(lone for lone in lone_fields(ref, cand) if _is_missed(lone, pair))]


def _in_labels(examination: Examination, known: set[str]) -> Iterator[SettingDifference]:
    """These fields are mostly labels, so `differences` passes over them."""
    yield from _other_types(examination)
    yield from _numbers_of_labels(examination.pair.models, known)


def _other_types(examination: Examination) -> Iterator[SettingDifference]:
    """`model_type` chooses the code, and so may be why the runs differ.

    Where both were loaded as the one class that they name, an Auto class still goes by it.
    """
    reference, candidate = examination.pair.models
    ref, cand = reference.interface.settings, candidate.interface.settings
    for name in ref:
        types = SettingDifference(name, ref[name], cand.get(name))
        if name.rpartition(".")[2] != "model_type":
            continue
        if not (types.ref and types.cand and types.is_real):
            continue
        if examination.differs or (name == "model_type" and reference.code.is_same(candidate.code)):
            yield types


def _numbers_of_labels(models: Models, known: set[str]) -> Iterator[SettingDifference]:
    if any(name.startswith(("id2label", "label2id")) for name in known):
        return
    if not all("labels" in model.shipment.deployed for model in models):
        return
    for label, ref, cand in unequal(*map(_label_numbers, models))[:1]:
        yield SettingDifference("label2id", {label: ref}, {label: cand})


def _label_numbers(model: ShippedModel) -> dict[str, Any]:
    """Without those that the library makes up where a config names none."""
    numbers = dict(model.shipment.label_numbers)
    for name, number in model.interface.settings.items():
        table, _, label = name.partition(".")
        if table == "label2id" and label:
            numbers[label] = number
    return {label: number for label, number in numbers.items() if label != f"LABEL_{number}"}


def _is_missed(lone: SettingDifference, pair: Pair) -> bool:
    """Whether the side that lacks a field may need it. Other code has other fields, and the
    runs judge what those do.
    """
    value, lacking = (lone.cand, pair.models[0]) if lone.ref is None else (lone.ref, pair.models[1])
    if value and _CEILING.search(lone.name.rpartition(".")[2]):
        return True
    if not pair.has_one_program:
        return False
    mentioned = (*lacking.code.read_in_runs, *lacking.code.read_in_building)
    return _is_named(lone.name, mentioned, lacking)


def _is_harmless(difference: SettingDifference, examination: Examination, folded: bool) -> bool:
    if examination.differs:
        return False
    if folded and _FACTOR.search(difference.name):
        return True
    if is_length(difference.name) and not _OF_A_TOWER.search(difference.name):
        lengths = [value for value in difference[1:] if value is not None]
        if all(type(value) is int and value < examination.longest for value in lengths):
            return True  # an input passed it, and the two agreed
    if all(
        is_switched_off(difference.name, model.interface.settings)
        for model in examination.pair.models
    ):
        return True
    return _is_unread(difference.name, examination.pair.models)


def _is_unread(name: str, models: Models) -> bool:
    """No code that runs names it, and it made no difference to what the constructors built."""
    codes: list[Code] = [model.code for model in models]
    if not all(code.read_in_runs for code in codes):  # a backend cannot tell
        return False
    if any(_is_named(name, model.code.read_in_runs, model) for model in models):
        return False
    in_building = any(_is_named(name, model.code.read_in_building, model) for model in models)
    return not in_building or codes[0].structure == codes[1].structure


def _is_named(name: str, mentioned: Iterable[str], model: ShippedModel) -> bool:
    """A plain table may be handed on whole, so to name it is to read all of its fields."""
    *holders, leaf = name.split(".")
    configs = model.shipment.parts
    tables = [each for each in holders if each not in configs and not _INNER_CONFIG.fullmatch(each)]
    return not {leaf, *tables}.isdisjoint(mentioned)
