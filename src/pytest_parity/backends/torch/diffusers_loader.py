"""Loads an `hf:` spec that is a model or a pipeline of diffusers."""

from __future__ import annotations

import json
import os
from typing import Any

from ... import backends
from ...errors import UsageError
from ..loaders import first_line, some

PIPELINE, MODEL = "model_index.json", "config.json"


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
    given = dict(options)
    if "dtype" in given:
        dtype = given.pop("dtype")
        given["torch_dtype"] = getattr(torch, str(dtype), dtype)
    if index[0] == PIPELINE and not given.get("trust_remote_code"):
        _refuse_own_code(spec, target, index[1])
    try:
        if index[0] == PIPELINE:
            return kind.from_pretrained(target, **given)
        if blank:
            return kind.from_config(index[1])
        model, info = kind.from_pretrained(target, output_loading_info=True, **given)
    except Exception as error:  # each file format has a type of its own
        raise UsageError(
            f"{spec} did not load ({first_line(error)}); check its files and the options"
        ) from error
    if info["missing_keys"]:
        warnings.append(f"{spec} has no values for {some(info['missing_keys'])}: left at random")
    return model


def _refuse_own_code(spec: str, target: str, index: dict[str, Any]) -> None:
    """Some releases of diffusers import a local folder's modules without asking."""
    import diffusers

    named = {key: value[0] for key, value in index.items() if isinstance(value, list) and value}
    for part, library in named.items():
        known = library in (None, "diffusers", "transformers") or hasattr(
            diffusers.pipelines, library
        )
        if not known or os.path.exists(os.path.join(target, part, f"{library}.py")):
            raise UsageError(
                f"{spec} needs code of its own ({library}); if you trust it, give the option "
                "trust_remote_code=True"
            )
