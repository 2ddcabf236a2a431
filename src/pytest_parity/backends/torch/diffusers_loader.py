"""Loads an `hf:` spec that is a model or a pipeline of diffusers."""

from __future__ import annotations

import inspect
import json
import os
from contextlib import contextmanager
from functools import partial
from typing import Any, Iterator, NamedTuple

from ... import backends
from ...errors import UsageError, first_line
from ..config_limits import require_room, require_sane, require_shards_inside
from ..hf_folders import HfFolder, folder_in
from ..loaders import IF_TRUSTED, check_options, some
from .loading import note_loading, size_of

PIPELINE, MODEL = "model_index.json", "config.json"
_FINDING = ("revision", "token", "cache_dir", "local_files_only", "variant", "use_safetensors")
# Beside these, an option is a setting of the model's. diffusers would pass over any other.
_OPTIONS = (
    *_FINDING,
    *("subfolder", "proxies", "force_download", "trust_remote_code", "custom_pipeline", "config"),
    *("dtype", "torch_dtype", "device_map", "max_memory", "offload_folder", "offload_state_dict"),
    *("low_cpu_mem_usage", "ignore_mismatched_sizes", "quantization_config", "disable_mmap"),
)


class DiffusersIndex(NamedTuple):
    """The file that names a class of diffusers: a pipeline's index, or a model's config."""

    is_pipeline: bool
    content: dict[str, Any]

    @property
    def class_name(self) -> str:
        return str(self.content["_class_name"])


def index_of(target: str, where: dict[str, Any]) -> DiffusersIndex | None:
    """None if the target is not one of diffusers'."""
    from transformers.utils import cached_file

    for file in (MODEL, PIPELINE):
        try:
            with open(cached_file(target, file, **where), "rb") as stream:
                content = json.load(stream)
        except (OSError, ValueError, TypeError):
            continue
        if isinstance(content, dict) and "_class_name" in content:
            return DiffusersIndex(file == PIPELINE, content)
        return None
    return None


def load(
    target: str, index: DiffusersIndex, options: dict[str, Any], warnings: list[str], blank: bool
) -> Any:
    """`blank` asks for a model with random weights."""
    backends.require("diffusers", "diffusers")
    spec = f"hf:{target}"
    kind = _class_of(spec, index)
    require_sane(spec, index.content)
    check_options(spec, options, _known_options(kind, index))
    options = _with_torch_dtype(spec, options)
    if index.is_pipeline:
        model, unloaded = _pipeline(target, kind, index, options)
    elif blank:
        return _blank_model(target, kind, index, options)
    else:
        model, unloaded = _model(target, kind, index, options)
    if not unloaded:
        return model
    if _is_hollow(model) and "device_map" not in options:
        raise UsageError(
            f"{spec} has no values for {some(unloaded)}, so it cannot run; mend the names in its "
            "checkpoint"
        )
    warnings.append(f"{spec} has no values for {some(unloaded)}: left at random")
    return model


def _class_of(spec: str, index: DiffusersIndex) -> Any:
    import diffusers

    if index.is_pipeline:
        return diffusers.DiffusionPipeline  # which finds the subclass itself
    kind = getattr(diffusers, index.class_name, None)
    bases = getattr(kind, "__mro__", ())
    if diffusers.ModelMixin not in bases and diffusers.DiffusionPipeline not in bases:
        raise UsageError(
            f"{spec}: diffusers {diffusers.__version__} has no model {index.class_name}"
        )
    return kind


def _known_options(kind: Any, index: DiffusersIndex) -> list[str]:
    import diffusers

    settings = [*inspect.signature(kind).parameters, *index.content]
    if index.is_pipeline:  # its optional parts and its options need not be in its index
        settings += inspect.signature(getattr(diffusers, index.class_name, kind)).parameters
    return [*_OPTIONS, *(name for name in settings if not name.startswith("_"))]


def _with_torch_dtype(spec: str, options: dict[str, Any]) -> dict[str, Any]:
    """Our option `dtype`, which may be a name, as diffusers takes it."""
    import torch

    if "dtype" not in options:
        return options
    options = dict(options)
    asked = options.pop("dtype")
    dtype = getattr(torch, str(asked), asked)
    if not isinstance(dtype, (torch.dtype, dict)):
        raise UsageError(f"{spec}: dtype={asked!r} is unknown; give one such as bfloat16")
    return {**options, "torch_dtype": dtype}


def _pipeline(
    target: str, kind: Any, index: DiffusersIndex, options: dict[str, Any]
) -> tuple[Any, list[str]]:
    """With the weights that its checkpoints have no values for."""
    spec = f"hf:{target}"
    if not options.get("trust_remote_code"):
        _refuse_own_code(spec, target, index.content)
    _require_sane_parts(spec, target, index.content)
    with _explaining_failure(spec):
        pipeline = kind.from_pretrained(target, **options)
        return pipeline, _unloaded_in_parts(pipeline, target, options)


def _model(
    target: str, kind: Any, index: DiffusersIndex, options: dict[str, Any]
) -> tuple[Any, list[str]]:
    """With the weights that its checkpoint has no values for."""
    spec, folder = f"hf:{target}", folder_in(target, options)
    require_shards_inside(folder)
    if os.path.isdir(folder):  # the size of a hub's files is not known yet
        settings = _settings(index, options)
        require_room(spec, size_of(lambda: kind.from_config(settings)), folder)
    with _explaining_failure(spec):
        model, report = kind.from_pretrained(target, output_loading_info=True, **options)
        return model, note_loading(model, report)


def _blank_model(target: str, kind: Any, index: DiffusersIndex, options: dict[str, Any]) -> Any:
    spec, settings = f"hf:{target}", _settings(index, options)
    require_shards_inside(folder_in(target, options))
    require_room(spec, size_of(lambda: kind.from_config(settings)), None)
    with _explaining_failure(spec):
        model = kind.from_config(settings)
        return model.to(options["torch_dtype"]) if "torch_dtype" in options else model


def _settings(index: DiffusersIndex, options: dict[str, Any]) -> dict[str, Any]:
    """The config from which the model is built anew."""
    changes = {name: value for name, value in options.items() if name not in _OPTIONS}
    settings = {**index.content, **changes}
    settings.pop("_use_default_values", None)  # which would put a default back
    settings.pop("quantization_config", None)  # a model that is built anew has floats
    return settings


@contextmanager
def _explaining_failure(spec: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file format has a type of its own
        raise UsageError(
            f"{spec} did not load ({first_line(error)}); check its files and the options"
        ) from error


def _is_hollow(model: Any) -> bool:
    """diffusers leaves a weight that it finds no values for on the meta device."""
    parts = model.components.values() if hasattr(model, "components") else [model]
    networks = [part for part in parts if hasattr(part, "parameters")]
    return any(weight.is_meta for network in networks for weight in network.parameters())


def _require_sane_parts(spec: str, target: str, index: dict[str, Any]) -> None:
    if os.path.isdir(target):
        for part in index:
            require_sane(f"{spec}'s {part}", HfFolder(target).table(f"{part}/{MODEL}"))
            require_shards_inside(os.path.join(target, part))


def _unloaded_in_parts(pipeline: Any, target: str, options: dict[str, Any]) -> list[str]:
    """A pipeline's loader gives no report, so each model's own is asked. It only maps the file."""
    import torch

    place = {key: options[key] for key in _FINDING if key in options}
    unloaded = []
    for name, part in pipeline.components.items():
        if not isinstance(part, torch.nn.Module) or name in options:
            continue
        load = partial(part.from_pretrained, target, subfolder=name, output_loading_info=True)
        try:
            report = load(**place)[1]
        except OSError:  # a pipeline takes a variant only for the parts that have it
            report = load(**{**place, "variant": None})[1]
        unloaded += [f"{name}.{weight}" for weight in note_loading(part, report)]
    return unloaded


def _refuse_own_code(spec: str, target: str, index: dict[str, Any]) -> None:
    """Some releases of diffusers import a local folder's modules without asking."""
    import diffusers

    for part, entry in index.items():
        if not isinstance(entry, list) or not entry:  # a part is listed as [library, class]
            continue
        library = entry[0]
        is_installed = library in (None, "diffusers", "transformers")
        is_known = is_installed or hasattr(diffusers.pipelines, library)
        if not is_known or os.path.exists(os.path.join(target, part, f"{library}.py")):
            raise UsageError(f"{spec} needs code of its own ({library}); {IF_TRUSTED}")
