"""A folder in transformers' layout, on disk or on the hub, whichever library runs its model."""

from __future__ import annotations

import inspect
import json
import os
from pathlib import Path
from typing import Any, Mapping

from .. import backends
from ..core import deployed
from ..errors import UsageError, first_line, panics_as_errors
from . import sentence_stages
from .config_limits import require_sane
from .tokenizers import FILES

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
STAGE_FILES = (sentence_stages.LIST, sentence_stages.OF_THE_FIRST, sentence_stages.OF_THE_WHOLE)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_PLACE = ("revision", "subfolder", "token", "cache_dir", "local_files_only")


class HfFolder:
    """`options` are its loader's, of which some say where it is on the hub."""

    def __init__(self, target: str, options: Mapping[str, Any] | None = None) -> None:
        options = options or {}
        self.target, self.trusted = target, bool(options.get("trust_remote_code"))
        self.place = {key: options[key] for key in _PLACE if key in options}
        self.on_disk = os.path.isdir(target)
        self.path = folder_in(target, options)

    @property
    def address(self) -> str:
        """Equal for two that are the very same folder."""
        if self.on_disk:
            return os.path.realpath(self.path)
        return f"{self.path}@{self.place.get('revision', 'main')}"

    def file(self, name: str) -> str | None:
        if self.on_disk:
            path = os.path.join(self.path, name)
            return os.path.abspath(path) if os.path.isfile(path) else None
        if backends.importable("transformers"):  # which may have a cache of its own
            from transformers.utils import cached_file as download
        else:
            from huggingface_hub import hf_hub_download as download
        try:
            return str(download(self.target, name, **self.place))
        except (OSError, ValueError):
            return None

    def json(self, name: str) -> Any:
        """None if it is missing."""
        path = self.file(name)
        if path is None:
            return None
        try:
            with open(path, "rb") as file:
                return json.load(file)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not JSON ({error}); mend it or save it again") from None

    def table(self, name: str) -> dict[str, Any]:
        content = self.json(name)
        return content if isinstance(content, dict) else {}

    def tokenizer(self) -> Any:
        return self.loaded("AutoTokenizer", FILES)

    def processor(self, for_images: bool) -> Any:
        loader = "AutoImageProcessor" if for_images else "AutoFeatureExtractor"
        # transformers' wrapper of a timm model keeps its preprocessing in the model's config.
        is_in_the_config = for_images and "pretrained_cfg" in self.table("config.json")
        return self.loaded(loader, ("config.json",) if is_in_the_config else PROCESSOR_FILES)

    def loaded(self, loader: str, files: tuple[str, ...]) -> Any:
        """None if it has none of those files, since a loader may then make something up."""
        if not any(map(self.file, files)):
            return None
        backends.require("transformers", "hf")
        import transformers

        try:
            kind = getattr(transformers, loader)
            with panics_as_errors():
                return kind.from_pretrained(
                    self.target, trust_remote_code=self.trusted, **self.place
                )
        except Exception as error:  # a library that it needs may be missing
            raise UsageError(first_line(error)) from None

    def generation(self) -> dict[str, Any]:
        """With no file of their own, the libraries take these settings from the model's config."""
        stated = self.table("generation_config.json")
        return deployed.generation(stated or deployed.generation_in(self.table("config.json")))

    def stages(self) -> list[str]:
        """Of sentence-transformers: the subfolder of each stage that has one."""
        return [stage.folder for stage in sentence_stages.stages_in(self.json) if stage.folder]

    def pooling(self) -> deployed.Deployed:
        """With the other stages and the settings of sentence-transformers, if that saved it."""
        return sentence_stages.deployed_in(self.json)


class AdapterFolder(HfFolder):
    """A PEFT adapter's. With an empty target, the adapter was not loaded from a folder.

    Its users take a tokenizer or a processor from the base's folder, unless it has its own.
    """

    def __init__(self, target: str, options: Mapping[str, Any], base: HfFolder | None) -> None:
        super().__init__(target, options)
        self.base = base

    @property
    def address(self) -> str:
        return super().address if self.target else ""

    def file(self, name: str) -> str | None:
        return super().file(name) if self.target else None

    def loaded(self, loader: str, files: tuple[str, ...]) -> Any:
        if self.base is None or any(map(self.file, files)):
            return super().loaded(loader, files)
        return self.base.loaded(loader, files)


def folder_in(target: str, options: Mapping[str, Any]) -> str:
    """The target, or the subfolder of it that a loader's options name."""
    return os.path.join(target, options.get("subfolder") or "")


def table_in(file: Path | None) -> dict[str, Any]:
    """Of a JSON file that was looked for already. Empty if there is none."""
    return HfFolder(str(file.parent)).table(file.name) if file else {}


def with_defaults(stored: Mapping[str, Any]) -> dict[str, Any] | None:
    """A config as its library would load it. None if that is not installed, or does not know it."""
    require_sane("a config", stored)
    try:
        if "_class_name" in stored:
            return _as_in_diffusers(stored)
        if "model_type" in stored and "auto_map" not in stored:
            import transformers

            return dict(transformers.AutoConfig.for_model(**stored).to_dict())
    except Exception:  # each config class refuses in its own way
        return None
    return None


def _as_in_diffusers(stored: Mapping[str, Any]) -> dict[str, Any]:
    import diffusers

    parameters = inspect.signature(getattr(diffusers, stored["_class_name"])).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    return {**defaults, **stored}
