"""Loads an `hf:` spec that is a model or a pipeline of diffusers."""

from __future__ import annotations

import inspect
import json
import os
from functools import partial
from typing import Any

from ... import backends
from ...errors import UsageError
from ..config_limits import require_room, require_sane, require_shards_inside
from ..hf_folders import HfFolder
from ..loaders import IF_TRUSTED, check_options, first_line, some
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


def index_of(target: str, where: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """The file that names a class of diffusers, and its content."""
    from transformers.utils import cached_file

    for file in (MODEL, PIPELINE):
        try:
            with open(cached_file(target, file, **where), "rb") as stream:
                content = json.load(stream)
        except (OSError, ValueError, TypeError):
            continue
        return (file, content) if isinstance(content, dict) and "_class_name" in content else None
    return None


def load(
    target: str,
    index: tuple[str, dict[str, Any]],
    options: dict[str, Any],
    warnings: list[str],
    blank: bool,
) -> Any:
    backends.require("diffusers", "diffusers")
    import diffusers
    import torch

    spec, name = f"hf:{target}", index[1]["_class_name"]
    kind: Any = (
        diffusers.DiffusionPipeline if index[0] == PIPELINE else getattr(diffusers, str(name), None)
    )
    if not {diffusers.DiffusionPipeline, diffusers.ModelMixin} & {*getattr(kind, "__mro__", ())}:
        raise UsageError(f"{spec}: diffusers {diffusers.__version__} has no model {name}")
    require_sane(spec, index[1])
    is_pipeline = index[0] == PIPELINE
    taken = [*inspect.signature(kind).parameters, *index[1]]
    if is_pipeline:  # its optional parts and its options need not be in its index
        taken += inspect.signature(getattr(diffusers, str(name), kind)).parameters
    check_options(spec, options, [*_OPTIONS, *(each for each in taken if each[:1] != "_")])
    given = dict(options)
    if "dtype" in given:
        dtype = given.pop("dtype")
        given["torch_dtype"] = getattr(torch, str(dtype), dtype)
        if not isinstance(given["torch_dtype"], (torch.dtype, dict)):
            raise UsageError(f"{spec}: dtype={dtype!r} is unknown; give one such as bfloat16")
    if is_pipeline and not given.get("trust_remote_code"):
        _refuse_own_code(spec, target, index[1])
    if is_pipeline:
        _require_sane_parts(spec, target, index[1])
    else:
        settings = {**index[1], **{k: v for k, v in options.items() if k not in _OPTIONS}}
        settings.pop("_use_default_values", None)  # which would put a default back
        settings.pop("quantization_config", None)  # a model that is built anew has floats
        folder = os.path.join(target, options.get("subfolder") or "")
        require_shards_inside(folder)
        if blank or os.path.isdir(folder):
            size = size_of(lambda: kind.from_config(settings))
            require_room(spec, size, None if blank else folder)
    try:
        if is_pipeline:
            model = kind.from_pretrained(target, **given)
            unloaded = _unloaded_in_parts(model, target, given)
        elif blank:
            model, unloaded = kind.from_config(settings), []
            if "torch_dtype" in given:
                model = model.to(given["torch_dtype"])
        else:
            model, report = kind.from_pretrained(target, output_loading_info=True, **given)
            unloaded = note_loading(model, report)
    except Exception as error:  # each file format has a type of its own
        raise UsageError(
            f"{spec} did not load ({first_line(error)}); check its files and the options"
        ) from error
    if unloaded and _is_hollow(model) and "device_map" not in options:
        raise UsageError(
            f"{spec} has no values for {some(unloaded)}, so it cannot run; mend the names in its "
            "checkpoint"
        )
    if unloaded:
        warnings.append(f"{spec} has no values for {some(unloaded)}: left at random")
    return model


def _is_hollow(model: Any) -> bool:
    """diffusers leaves a weight that it finds no values for on the meta device."""
    parts = getattr(model, "components", {"": model}).values()
    return any(w.is_meta for part in parts for w in getattr(part, "parameters", list)())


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

    named = {key: value[0] for key, value in index.items() if isinstance(value, list) and value}
    for part, library in named.items():
        known = library in (None, "diffusers", "transformers") or hasattr(
            diffusers.pipelines, library
        )
        if not known or os.path.exists(os.path.join(target, part, f"{library}.py")):
            raise UsageError(f"{spec} needs code of its own ({library}); {IF_TRUSTED}")
