"""The files in two models' folders that no loader has read, such as a pooling stage's."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterator
from pathlib import Path

from ...backends.hf_folders import PROCESSOR_FILES, STAGE_FILES
from ...formats.companions import Purpose, file_gaps, purpose_of
from ...formats.folders import local_folder
from ...formats.listing import sort_files
from ...inputs.shipped import ShippedModel
from ...phrases import listed
from ...verdict.gaps import Gap, GapKind

# Where a folder cannot be listed, as on the hub, it is asked for those that libraries look for.
_ASKED_FOR = (
    *STAGE_FILES,
    "adapter_config.json",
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


def unread_files(
    sides: tuple[ShippedModel, ShippedModel], compared: Collection[Purpose]
) -> Iterator[Gap]:
    """`compared` says which of the tokenizer and the processor were loaded, and judged so."""
    shipments = [side.shipment for side in sides]
    if not all(each.address for each in shipments) or shipments[0].address == shipments[1].address:
        return
    loaded_folders = {"", *(part for each in shipments for part in each.parts)}

    def is_accounted(path: str) -> bool:
        purpose, folder = purpose_of(path), posixpath.dirname(path)
        if purpose == "paper":
            return True
        if folder not in loaded_folders:
            return False
        is_a_part = bool(folder) and (purpose != "other" or path.endswith(_WEIGHTS))
        return is_a_part or purpose in (*_ALWAYS_ACCOUNTED, *compared)

    present = [path for side in sides for path in _listed(side)]
    paths = [path for path in (*present, *_ASKED_FOR, *_OF_PREPROCESSING) if not is_accounted(path)]
    labels = sides[0].label, sides[1].label
    gaps = list(file_gaps(paths, (sides[0].file, sides[1].file), labels))
    if not any(each.is_export for each in shipments):
        yield from gaps
        return
    # An export is one file, so nothing is missing from the folder in which it lies.
    yield from (gap for gap in gaps if gap.kind is not GapKind.LONE_FILE)
    for label in labels:
        if lone := [gap.facts[0] for gap in gaps if gap.side == label]:
            yield Gap(GapKind.NO_SUCH_THING, side=label, facts=(listed(lone, 2),))


def _listed(side: ShippedModel) -> list[str]:
    """But for its checkpoint, that checkpoint's copies in other formats, and training state."""
    shipment = side.shipment
    if not shipment.on_disk or shipment.is_export:
        return []
    paths = local_folder(Path(shipment.address), shipment.address).paths
    listing = sort_files(paths, lambda index: ())
    # A graph or a GGUF file in the folder is another model, which can be checked in its turn.
    further = [
        path for path in listing.further if not path.endswith((".onnx", ".gguf", ".index.json"))
    ]
    return [*listing.no_weights, *further]
