"""The files that go into a converted folder beside its weights: only those that a library reads."""

from __future__ import annotations

import json
import posixpath
import re
import shutil
from pathlib import Path
from typing import Any

from ..backends.hf_folders import PROCESSOR_FILES, STAGE_FILES, HfFolder, table_in
from ..backends.tokenizers import EVERY_FILE
from ..core import deployed
from ..formats.companions import Purpose, purpose_of
from ..formats.listing import READABLE
from ..inputs.shipped import ShippedModel

GENERATION = "generation_config.json"
_OF_A_TOKENIZER = (*EVERY_FILE, "normalizer.json")
_FOR_READERS = re.compile(r"(readme|licen[sc]e|notice).*", re.IGNORECASE)
_READ_BY_A_LIBRARY: tuple[Purpose, ...] = ("tokenizer", "processor", "config", "generation")
# A model's config has these too, but its generation config may well know more of them.
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def write_beside(
    source: ShippedModel | None, target: ShippedModel, config: Path | None, out: Path
) -> list[str]:
    """`config` is the file that the target was built from. Returns what came from the source."""
    of_target = _files_of(target)
    inherited = _inherited(source, of_target) if source else {}
    for name, file in {**inherited, **of_target}.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, out / name)
    taken = list(inherited)
    if "generation" in target.shipment.deployed and GENERATION not in of_target:
        of_source = source.file(GENERATION) if source else None
        settings = _generation(table_in(of_source), table_in(config or target.file("config.json")))
        (out / GENERATION).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        if of_source:
            taken.append(GENERATION)
    return taken


def _generation(of_source: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """The source's, with what the target's config says. transformers 5 drops that from a config."""
    stated = {name: v for name, v in deployed.generation_in(config).items() if v is not None}
    ids = {name: stated.pop(name) for name in _TOKEN_IDS if name in stated}
    settings = {**(of_source or ids), **stated}
    settings.pop("_from_model_config", None)  # or a loader would make it anew from the config
    return settings


def _inherited(source: ShippedModel, of_target: dict[str, Path]) -> dict[str, Path]:
    """The two models take the same inputs, so what prepares the source's serves the target."""
    if not source.shipment.address or source.shipment.is_export:
        return {}
    wanted = {"tokenizer", "processor"} - {purpose_of(name) for name in of_target}
    files = _files_of(source)
    stages = () if "modules.json" in of_target else _stages_of(files.get("modules.json"))

    def is_of_a_stage(name: str) -> bool:
        return bool(stages) and (name in STAGE_FILES or posixpath.dirname(name) in stages)

    def is_wanted(name: str) -> bool:
        in_place = posixpath.dirname(name) in ("", "additional_chat_templates")
        return in_place and purpose_of(name) in wanted

    return {name: file for name, file in files.items() if is_wanted(name) or is_of_a_stage(name)}


def _stages_of(modules: Path | None) -> tuple[str, ...]:
    """The subfolders that sentence-transformers loads. None may lead out of the folder."""
    folders = HfFolder(str(modules.parent)).stages() if modules else []
    return tuple(name for name in folders if re.fullmatch(r"\w[\w.-]*", name))


def _files_of(model: ShippedModel) -> dict[str, Path]:
    return _shipped(Path(model.shipment.address)) if model.shipment.on_disk else _asked(model)


def _asked(side: ShippedModel) -> dict[str, Path]:
    """Of a model on the hub."""
    names = [*_OF_A_TOKENIZER, *PROCESSOR_FILES, *STAGE_FILES, GENERATION]
    for stage in _stages_of(side.file("modules.json")):
        names += [f"{stage}/config.json", f"{stage}/model.safetensors"]
    files = {name: side.file(name) for name in names}
    return {name: file for name, file in files.items() if file}


def _shipped(folder: Path) -> dict[str, Path]:
    """A config may lie in a project's own folder, among its secrets and its other models."""
    runs_own_code = "auto_map" in HfFolder(str(folder)).table("config.json")
    modules = folder / "modules.json"
    stages = _stages_of(modules if modules.is_file() else None)
    files = {}
    for entry in _visible(folder):
        if entry.is_file() and _belongs(entry.name, runs_own_code):
            files[entry.name] = entry
        elif entry.is_dir():
            for file in _of_a_subfolder(entry, is_a_stage=entry.name in stages):
                files[f"{entry.name}/{file.name}"] = file
    return files


def _of_a_subfolder(folder: Path, is_a_stage: bool) -> list[Path]:
    files = [entry for entry in _visible(folder) if entry.is_file()]
    weights = [file for file in files if file.name.endswith(READABLE)]
    if weights and not is_a_stage:  # it is another model
        return []
    return [file for file in files if file in weights or _belongs(file.name, runs_own_code=False)]


def _visible(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__")))


def _belongs(name: str, runs_own_code: bool) -> bool:
    purpose = purpose_of(name)
    if purpose == "code":
        return runs_own_code
    return (
        purpose in _READ_BY_A_LIBRARY or name in STAGE_FILES or bool(_FOR_READERS.fullmatch(name))
    )
