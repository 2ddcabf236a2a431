"""Loads an `hf:` spec with transformers, or with diffusers if it is theirs."""

from __future__ import annotations

import copy
import difflib
import inspect
import os
import weakref
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Iterator

from ... import backends
from ...errors import UsageError
from ..config_limits import require_room, require_sane, require_shards_inside
from ..hf_folders import HfFolder
from ..loaders import IF_TRUSTED, check_options, first_line, some
from . import diffusers_loader, hf_classes
from .loading import note_cut, note_guess, note_loading, same_draws, size_of

_HUB_OPTIONS = (
    "revision",
    "code_revision",
    "subfolder",
    "gguf_file",
    "token",
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "trust_remote_code",
)
_PLACE = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "proxies")
_BUILDING = ("attn_implementation", "experts_implementation", "dtype")
_SOURCES: weakref.WeakKeyDictionary[Any, tuple[str, dict[str, Any]]] = weakref.WeakKeyDictionary()
_MODEL_OPTIONS = (
    "attn_implementation",
    "experts_implementation",
    "dtype",
    "device_map",
    "variant",
    "use_safetensors",
)
_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers", "depth")
# difflib's ratio, above which an unknown option is taken for a slip of the keyboard.
_MISSPELT = 0.8


def load(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    backends.require("transformers", "hf")
    backends.require("torch", "hf")
    spec, blank = f"hf:{target}", options.pop("blank", None)
    where = {key: options[key] for key in _HUB_OPTIONS if key in options}
    require_sane(spec, options)
    if index := diffusers_loader.index_of(target, {k: where[k] for k in _PLACE if k in where}):
        model = diffusers_loader.load(target, index, options, warnings, blank=bool(blank))
    else:
        model = _of_transformers(target, options, where, blank, warnings)
    _SOURCES[model] = os.path.abspath(target) if os.path.isdir(target) else target, where
    return model


def _of_transformers(
    target: str, options: dict[str, Any], where: dict[str, Any], blank: Any, warnings: list[str]
) -> Any:
    """`blank` asks for random weights. It is true, or the task to build the model for."""
    spec = f"hf:{target}"
    config: Any = options.get("config")
    config_path = target if config is None else config
    if not hasattr(config, "model_type"):  # it may be given as an object or as a path
        config = _hf_config(spec, os.fspath(config_path), where)
    layers, depths = options.pop("layers", None), {}
    if layers is not None:
        depths = _keep_first(spec, config, layers)
        settings = {k: options.pop(k) for k in list(options) if k != "dtype" and hasattr(config, k)}
        config.update(settings)  # which a loader that is given a config would not apply
        options["config"] = config
    architecture = _architecture(spec, options.get("architectures", config.architectures))
    if architecture is None and isinstance(blank, str):
        architecture = hf_classes.for_task(config, blank)
    try:
        choice = hf_classes.choose(config, architecture, bool(options.get("trust_remote_code")))
    except UsageError as error:
        raise UsageError(f"{spec}: {error}") from None
    if not blank:
        require_shards_inside(os.path.join(target, options.get("subfolder") or ""))
    _require_room(spec, target, choice.loader, config, options, bool(blank))
    if blank:
        return _blank(spec, choice.loader, config, options)
    with nullcontext() if layers is None else _quietly():  # it would list each weight left out
        model, report = _pretrained(target, choice.loader, config, options)
    if choice.own_code:
        hf_classes.require_own(model, choice.own_code, target, where)
    if unloaded := note_loading(model, report):
        warnings.append(f"{spec} has no values for {some(unloaded)}: left at random")
    built, unused = type(model).__name__, report["unexpected_keys"]
    if architecture is None:
        note_guess(model)
    if layers is not None:
        note_cut(model, layers, depths)
        if layers < (total := max(depths.values())):
            warnings.append(f"only the first {layers} of {total} blocks of {spec} were loaded")
    elif architecture not in (None, built) and unused:
        warnings.append(f"{spec} names {architecture}, and {built} does not use {some(unused)}")
    warnings += _substitutions(target, model, config, options)
    return model


def _pretrained(target: str, loader: Any, config: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The model, and the library's report on its checkpoint."""
    spec, known = f"hf:{target}", [*_HUB_OPTIONS, *_MODEL_OPTIONS, *vars(config)]
    try:
        given = _with_dtype_as_known(options)
        with same_draws():
            model, report = loader.from_pretrained(target, output_loading_info=True, **given)
    except Exception as error:  # each file format has a type of its own
        if isinstance(error, TypeError):
            taken = inspect.signature(loader.from_pretrained).parameters
            check_options(spec, options, [*known, *taken])
        raise UsageError(
            f"{spec} did not load ({first_line(error)}); check its files and the options"
        ) from error
    _refuse_misspellings(spec, model, [key for key in options if not hasattr(config, key)], known)
    _keep_out_of_generation(model, [key for key in options if hasattr(config, key)])
    return model, report


def _keep_out_of_generation(model: Any, settings: list[str]) -> None:
    """transformers copies each option for the model's config into its generation config too."""
    generation = getattr(model, "generation_config", None)
    if generation is not None:
        for key in set(settings) - vars(type(generation)()).keys():
            vars(generation).pop(key, None)


def _require_room(
    spec: str, target: str, loader: Any, config: Any, options: dict[str, Any], blank: bool
) -> None:
    folder = os.path.join(target, options.get("subfolder") or "")
    if not blank and not os.path.isdir(folder):
        return  # the size of a hub's files is not known yet

    def build() -> Any:
        changed = {key: value for key, value in options.items() if key in vars(config)}
        trust = {"trust_remote_code": options.get("trust_remote_code")}
        with _quietly():
            return _blank(spec, loader, copy.deepcopy(config), {**changed, **trust})

    require_room(spec, size_of(build), None if blank else folder)


def _keep_first(spec: str, config: Any, layers: Any) -> dict[str, int]:
    """Cuts each stack of blocks, as both an encoder's and a decoder's. Returns their depths."""
    if type(layers) is not int or layers < 1:
        raise UsageError(f"{spec}: layers={layers!r} is no count of blocks; give 1 or more")
    depths: dict[str, int] = {}
    inner = {f"{key}.": each for key, each in vars(config).items() if hasattr(each, "model_type")}
    for prefix, each in {"": config, **inner}.items():
        own = {name: n for name in _DEPTHS if type(n := getattr(each, name, None)) is int}
        for name, value in list(vars(each).items()):  # a setting for each block
            if isinstance(value, list) and len(value) in own.values() and "layer" in name:
                setattr(each, name, value[:layers])
        for name, depth in own.items():
            with suppress(AttributeError, NotImplementedError):  # it follows from another
                setattr(each, name, min(depth, layers))
            depths[prefix + name] = depth
    if not depths:
        raise UsageError(f"{spec} states no number of blocks, so it cannot be cut; check it whole")
    return depths


@contextmanager
def _quietly() -> Iterator[None]:
    from transformers import logging

    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)


def _blank(spec: str, loader: Any, config: Any, options: dict[str, Any]) -> Any:
    """With random weights, for a conversion to fill."""
    building = {key: options[key] for key in _BUILDING if key in options}
    settings = {
        k: v for k, v in options.items() if k not in (*_HUB_OPTIONS, *_MODEL_OPTIONS, "config")
    }
    check_options(spec, settings, vars(config))
    config.update(settings)
    vars(config).pop("quantization_config", None)  # its weights will be floats
    if hasattr(loader, "from_config"):  # an Auto class
        return loader.from_config(
            config,
            trust_remote_code=bool(options.get("trust_remote_code")),
            **_with_dtype_as_known(building),
        )
    return loader._from_config(config, **_with_dtype_as_known(building))


def folder_of(model: Any) -> HfFolder | None:
    """The one that a model was loaded from, on disk or on the hub."""
    target, options = _SOURCES.get(model, (getattr(model, "name_or_path", None), {}))
    return HfFolder(str(target), options) if target else None


def _with_dtype_as_known(options: dict[str, Any]) -> dict[str, Any]:
    """Before transformers 4.56 it was `torch_dtype`, and a model might ignore `dtype`."""
    import torch
    import transformers

    release = tuple(map(int, transformers.__version__.split(".")[:2]))
    if release >= (4, 56) or "dtype" not in options:
        return options
    others = dict(options)
    dtype = others.pop("dtype")
    return {**others, "torch_dtype": getattr(torch, str(dtype), dtype)}


def _hf_config(spec: str, target: str, where: dict[str, Any]) -> Any:
    import transformers

    try:
        stored, _ = transformers.PretrainedConfig.get_config_dict(target, **where)
    except Exception:  # the next call says why
        stored = {}
    require_sane(spec, stored)
    try:
        # Left unsaid, transformers would ask at the terminal.
        return transformers.AutoConfig.from_pretrained(
            target, **{"trust_remote_code": False, **where}
        )
    except Exception as error:  # a wrong field raises whatever the code that reads it does
        why = " ".join(str(error).split())[:300] if stored else first_line(error)
    if "AutoConfig" in str(stored.get("auto_map")) and not where.get("trust_remote_code"):
        raise UsageError(f"{spec} needs code of its own; {IF_TRUSTED}")
    if stored or os.path.isfile(os.path.join(target, "config.json")):
        raise UsageError(f"{spec} has a config that does not load ({why}); check its files")
    raise UsageError(
        f"{spec} is neither a model folder nor a model that the hub serves; check the "
        f"spelling ({why})"
    )


def _architecture(spec: str, listed: Any) -> str | None:
    if isinstance(listed, str):
        raise UsageError(f"{spec}: architectures is a list; write [{listed!r}]")
    return str(listed[0]) if listed else None


def _refuse_misspellings(spec: str, model: Any, options: list[str], known: list[str]) -> None:
    """A class that takes any keyword would ignore one."""
    taken = inspect.signature(type(model).__init__).parameters
    if any(each.kind is each.VAR_KEYWORD for each in taken.values()):
        known = [*known, *taken, *inspect.signature(model.from_pretrained).parameters]
        near = [key for key in options if difflib.get_close_matches(key, known, 1, _MISSPELT)]
        check_options(spec, near, known)


def _substitutions(target: str, model: Any, config: Any, options: dict[str, Any]) -> Iterator[str]:
    """Where transformers may have run something else than was meant."""
    built_in = type(model).__module__.startswith("transformers.")
    if built_in and hf_classes.own_classes(config) and options.get("trust_remote_code") is None:
        yield (
            f"hf:{target} has code of its own, but transformers' {type(model).__name__} runs; "
            "choose with the option trust_remote_code=True or False"
        )
    asked = options.get("attn_implementation")
    used = getattr(model.config, "_attn_implementation", asked)
    if isinstance(asked, str) and used != asked:
        yield f"hf:{target} runs the attention {used!r} in place of {asked!r}"
    has_adapter = os.path.exists(os.path.join(target, "adapter_config.json"))
    if has_adapter and not backends.importable("peft"):
        yield f"hf:{target} runs without its adapter; install peft"
