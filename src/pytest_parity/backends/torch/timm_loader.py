"""Loads a `timm:` spec: a folder that timm saved, on disk or on the hub."""

from __future__ import annotations

import inspect
import re
from typing import Any

from ... import backends
from ...errors import UsageError, first_line
from ..config_limits import require_room, require_sane
from ..hf_folders import HfFolder
from ..loaders import NAME_THE_INTERPRETER, check_options, untrusted_pickle
from .claims import is_of_timm

_OPTIONS = (
    *("revision", "subfolder", "token", "cache_dir"),
    *("dtype", "use_safetensors", "trust_remote_code"),
)
# With these in its `pretrained_cfg`, timm would take the weights from elsewhere.
_SOURCES = ("source", "file", "url", "hf_hub_id", "hf_hub_filename", "state_dict", "custom_load")
_AT_THE_TOP = ("num_classes", "label_names", "label_descriptions")
_OF_THE_WRAPPER = "timm_model."  # transformers' wrapper holds the model under this name


def load(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    spec = f"timm:{target}"
    _require_timm(target)
    from .hf_loader import absolute, note_folder

    check_options(spec, options, _OPTIONS)
    folder = HfFolder(absolute(target), options)
    config = folder.json("config.json")
    if not is_of_timm(config):
        raise UsageError(
            f"{spec} has no config.json of timm's; name a folder that timm's save_for_hf wrote, or "
            "a model on the hub, such as timm/resnet18.a1_in1k"
        )
    require_sane(spec, config)
    weights = _weights(spec, folder, bool(options.get("use_safetensors")))
    model = _built(spec, config, weights, folder)
    note_folder(model, folder)
    return _cast(spec, model, options["dtype"]) if "dtype" in options else model


def _require_timm(target: str) -> None:
    try:
        backends.require("timm", "timm")
    except UsageError as error:
        raise UsageError(
            f"{target} is a model of timm's, and {error}. If another interpreter has it, "
            f"{NAME_THE_INTERPRETER}"
        ) from None


def _weights(spec: str, folder: HfFolder, is_safe_only: bool) -> dict[str, Any]:
    import torch
    from safetensors.torch import load_file

    safe = folder.file("model.safetensors")
    pickled = None if safe else folder.file("pytorch_model.bin")
    if not (safe or pickled):
        raise UsageError(f"{spec} has no model.safetensors; check its files")
    if pickled and is_safe_only:
        raise untrusted_pickle(folder.target, spec)
    try:
        tensors = load_file(safe) if safe else torch.load(pickled, "cpu", weights_only=True)
    except Exception as error:  # each file format has a type of its own
        raise UsageError(f"{spec} did not load ({first_line(error)}); check its files") from error
    prefix = re.compile(f"^{re.escape(_OF_THE_WRAPPER)}")
    return {prefix.sub("", name): tensor for name, tensor in tensors.items()}


def _built(spec: str, config: dict[str, Any], weights: dict[str, Any], folder: HfFolder) -> Any:
    """As timm builds a model from the hub, but with the weights that are given here."""
    import timm

    from .loading import size_of

    name, arguments = str(config["architecture"]), config.get("model_args") or {}
    if not re.fullmatch(r"[\w.]+", name) or not timm.is_model(name):
        raise UsageError(f"{spec}: timm {timm.__version__} has no model {name!r}; upgrade it")
    if for_the_loader := set(arguments) & set(inspect.signature(timm.create_model).parameters):
        raise UsageError(
            f"{spec} has {min(for_the_loader)} among its model_args, which is no setting of a "
            "model; take it out"
        )
    stated = _pretrained_cfg(config)
    size = size_of(lambda: timm.create_model(name, pretrained_cfg=stated, **arguments))
    require_room(spec, size, folder.path if folder.on_disk else None)
    try:
        with_weights = {**stated, "state_dict": weights}
        model = timm.create_model(name, pretrained=True, pretrained_cfg=with_weights, **arguments)
    except Exception as error:  # a wrong field raises whatever the code that reads it does
        why = " ".join(str(error).split())[:300]
        raise UsageError(f"{spec} did not load ({why}); check its config and its files") from error
    model.pretrained_cfg.pop("state_dict", None)
    return model


def _pretrained_cfg(config: dict[str, Any]) -> dict[str, Any]:
    import timm

    stated = dict(config.get("pretrained_cfg") or config)
    if "labels" in stated:  # in early releases
        stated["label_names"] = stated["labels"]
    stated.update({name: config[name] for name in _AT_THE_TOP if name in config})
    known = inspect.signature(timm.models.PretrainedCfg).parameters
    return {name: value for name, value in stated.items() if name in known and name not in _SOURCES}


def _cast(spec: str, model: Any, asked: Any) -> Any:
    import torch

    dtype = getattr(torch, str(asked), asked)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"{spec}: dtype={asked!r} is unknown; give one such as bfloat16")
    return model.to(dtype)
