"""The files in two models' folders that no loader has read, such as a pooling stage's."""

from __future__ import annotations

import posixpath
from collections.abc import Collection
from functools import partial
from pathlib import Path

from ...backends.hf_folders import ADAPTER_CONFIG, PROCESSOR_FILES, STAGE_FILES
from ...backends.tokenizers import EVERY_FILE
from ...formats.companions import Purpose, file_gaps, purpose_of
from ...formats.folders import local_folder
from ...formats.listing import sort_files
from ...inputs.shipped import ShippedModel
from ...phrases import listed
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..examining.pair import Models
from .file_prints import compared_file
from .stage_files import is_code_of_a_stage, is_judged_as_settings, lone_stage_settings

# Where a folder cannot be listed, as on the hub, it is asked for those that libraries look for.
_ASKED_FOR = (
    *STAGE_FILES,
    ADAPTER_CONFIG,
    "1_Pooling/config.json",
    "2_Dense/config.json",
    "2_Dense/model.safetensors",
)
_OF_PREPROCESSING = (
    "tokenizer_config.json",
    "tokenizer.json",
    "chat_template.jinja",
    *PROCESSOR_FILES,
)
# What these hold shows in the model that was loaded, or they are for people.
_ALWAYS_ACCOUNTED: tuple[Purpose, ...] = ("config", "generation", "code")
_WEIGHTS = (".safetensors", ".bin")


def unread_files(models: Models, compared: Collection[Purpose]) -> list[Gap]:
    """`compared` says which of the tokenizer and the processor were loaded, and judged so."""
    ref, cand = (model.shipment for model in models)
    notes = list(lone_stage_settings(models))
    if not (ref.address and cand.address) or ref.address == cand.address:
        return notes
    names = [name for name in _names_in(models) if not _is_accounted(name, models, compared)]
    labels = models[0].label, models[1].label
    gaps = list(file_gaps(names, partial(compared_file, models), labels))
    if ref.is_export or cand.is_export:
        gaps = _beside_an_export(gaps, models)
    return [*gaps, *notes]


def names_to_compare(models: Models) -> list[str]:
    """Every file that some part of the inventory may ask for, whatever the port."""
    folders = ["", *(f"{part}/" for part in models[0].shipment.parts if "." not in part)]
    of_tokenizers = [folder + name for folder in folders for name in EVERY_FILE]
    return [name for name in (*_names_in(models), *of_tokenizers) if purpose_of(name) != "paper"]


def _names_in(models: Models) -> list[str]:
    present = [
        name for model in models for name in model.archive.recall("listed", partial(_listed, model))
    ]
    return [*present, *_ASKED_FOR, *_OF_PREPROCESSING]


def _is_accounted(path: str, models: Models, compared: Collection[Purpose]) -> bool:
    purpose, folder = purpose_of(path), posixpath.dirname(path)
    loaded = {"", *(part for model in models for part in model.shipment.parts)}
    if purpose == "paper" or path in loaded or is_judged_as_settings(path, models):
        return True
    if folder not in loaded or is_code_of_a_stage(path, models):
        return False
    is_a_part = bool(folder) and (purpose != "other" or path.endswith(_WEIGHTS))
    return is_a_part or purpose in (*_ALWAYS_ACCOUNTED, *compared)


def _beside_an_export(gaps: list[Gap], models: Models) -> list[Gap]:
    """An export is one file, so little is missing from the folder in which it lies."""
    lone = [gap for gap in gaps if gap.kind is GapKind.LONE_FILE and not _is_missed(gap, models)]
    kept = [gap for gap in gaps if gap not in lone]
    for model in models:
        if files := [gap.facts[0] for gap in lone if gap.side == model.label]:
            kept.append(Gap(GapKind.NO_SUCH_THING, side=model.label, facts=(listed(files, 2),)))
    return kept


def _is_missed(lone: Gap, models: Models) -> bool:
    """Whoever loads a port's folder by its config takes the tokenizer and the processor from it."""
    reference, candidate = models
    is_preprocessing = lone.subject in ("tokenizer", "processor")
    return is_preprocessing and lone.side == reference.label and candidate.shipment.has_a_folder


def _listed(model: ShippedModel) -> list[str]:
    """But for its checkpoint, that checkpoint's copies in other formats, and training state."""
    shipment = model.shipment
    if not shipment.on_disk or shipment.is_export:
        return []
    paths = local_folder(Path(shipment.address), shipment.address).paths
    listing = sort_files(paths, lambda index: ())
    # A graph or a GGUF file in the folder is another model, which can be checked in its turn.
    further = [
        path for path in listing.further if not path.endswith((".onnx", ".gguf", ".index.json"))
    ]
    return [*listing.no_weights, *further]
