"""Which bare folders are those of sentence-transformers and of timm. No framework is imported."""

from __future__ import annotations

import posixpath
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Sequence

from ...errors import UsageError
from ..hf_folders import ADAPTER_WEIGHTS, WEIGHT_FILES, HfFolder
from ..sentence_stages import ReadJson, Stage, stages_in

if TYPE_CHECKING:
    from ...formats.folders import Folder

# After the model itself. Their classes are known to run no code that a config names.
KNOWN_STAGES = ("Pooling", "Normalize", "Dense", "LayerNorm", "Dropout")
# With one of these, the first stage gives something else than the model's usual output.
_OTHER_OUTPUTS = ("transformer_task", "modality_config", "module_output_name")


def of_sentence_transformers(folder: Folder) -> str | None:
    """One with other stages is left to transformers, and its files are then compared."""
    stages = stages_in(_reader(folder))
    if not stages or unknown_stage(stages):
        return None
    weights = (posixpath.join(stages[0].folder, name) for name in (*WEIGHT_FILES, *ADAPTER_WEIGHTS))
    return folder.label if any(name in folder.paths for name in weights) else None


def unknown_stage(stages: Sequence[Stage]) -> str | None:
    """In words, the first thing among them that only the library's own loader can build."""
    first, *later = stages
    if first.kind != "Transformer":
        return f"the stage {first.kind}"
    for name in _OTHER_OUTPUTS:
        if name in first.settings:
            return f"a {name} of its own"
    for stage in later:
        if stage.kind not in KNOWN_STAGES:
            return f"the stage {stage.kind}"
        activation = str(stage.settings.get("activation_function", "torch.nn."))
        if not activation.startswith("torch.nn."):
            return f"the activation {activation}"
    return None


def of_timm(folder: Folder) -> str | None:
    """A config with a `model_type` was saved by transformers' wrapper, and stays with that."""
    if not any(name in folder.paths for name in WEIGHT_FILES):
        return None
    with suppress(UsageError):  # whichever loader gets a broken config will say so
        config = _reader(folder)("config.json")
        if is_of_timm(config) and "model_type" not in config:
            return folder.label
    return None


def is_of_timm(config: Any) -> bool:
    """Early releases wrote the fields of `pretrained_cfg` at the top."""
    if not isinstance(config, dict) or "architecture" not in config:
        return False
    return "pretrained_cfg" in config or "input_size" in config


def _reader(folder: Folder) -> ReadJson:
    if not folder.is_listed:  # its files can still be asked for by name
        return HfFolder(folder.label).json

    def read(name: str) -> Any:
        if name not in folder.paths:
            return None
        file = folder.fetch(name)
        return HfFolder(str(file.parent)).json(file.name)

    return read
