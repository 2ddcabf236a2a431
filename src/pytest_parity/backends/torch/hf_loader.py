"""Loads an `hf:` spec with transformers, or with diffusers if it is theirs."""

from __future__ import annotations

import difflib
import inspect
import os
import weakref
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Iterator

from ... import backends
from ...errors import UsageError
from ..loaders import check_options, first_line, some
from . import diffusers_loader, hf_classes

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
    if index := diffusers_loader.index_of(target, {k: where[k] for k in _PLACE if k in where}):
        return diffusers_loader.load(target, index, options, warnings, blank=bool(blank))
    config: Any = options.get("config")
    if not hasattr(config, "model_type"):  # it may be given as an object or as a path
        config = _hf_config(spec, os.fspath(config or target), where)
    if (layers := options.pop("layers", None)) is not None:
        total = _keep_first(spec, config, layers)
        settings = {k: options.pop(k) for k in list(options) if k != "dtype" and hasattr(config, k)}
        config.update(settings)  # which a loader that is given a config would not apply
        options["config"] = config
        warnings += [f"only the first {layers} of {total} blocks of {spec} were loaded"] * (
            layers < total
        )
    architecture = _architecture(spec, options.get("architectures", config.architectures))
    if architecture is None and isinstance(blank, str):
        architecture = hf_classes.for_task(config, blank)
    try:
        choice = hf_classes.choose(config, architecture, bool(options.get("trust_remote_code")))
    except UsageError as error:
        raise UsageError(f"{spec}: {error}") from None
    if blank:
        model = _blank(spec, choice.loader, config, options)
        _SOURCES[model] = target, where
        return model
    known = [*_HUB_OPTIONS, *_MODEL_OPTIONS, *vars(config)]
    try:
        given = _with_dtype_as_known(options)
        with nullcontext() if layers is None else _quietly():  # it would list each weight left out
            model, info = choice.loader.from_pretrained(target, output_loading_info=True, **given)
    except Exception as error:  # each file format has a type of its own
        if "unexpected keyword" in str(error):
            check_options(spec, options, known)
        raise UsageError(
            f"{spec} did not load ({first_line(error)}); check its files and the options"
        ) from error
    _refuse_misspellings(spec, model, [key for key in options if not hasattr(config, key)], known)
    if choice.own_code:
        hf_classes.require_own(model, choice.own_code, target, where)
    mismatched = [key if isinstance(key, str) else key[0] for key in info["mismatched_keys"]]
    if random := [*info["missing_keys"], *mismatched]:
        warnings.append(f"{spec} has no values for {some(random)}: left at random")
    built = type(model).__name__
    if layers is None and architecture not in (None, built) and (unused := info["unexpected_keys"]):
        warnings.append(f"{spec} names {architecture}, and {built} does not use {some(unused)}")
    warnings += _substitutions(target, model, config, options)
    _SOURCES[model] = target, where
    return model


def _keep_first(spec: str, config: Any, layers: Any) -> int:
    """Cuts each stack of blocks, as both an encoder's and a decoder's. Returns the deepest."""
    if type(layers) is not int or layers < 1:
        raise UsageError(f"{spec}: layers={layers!r} is no count of blocks; give 1 or more")
    depths: list[int] = []
    inner = (each for each in vars(config).values() if hasattr(each, "model_type"))
    for each in (config, *inner):
        own = {name: n for name in _DEPTHS if type(n := getattr(each, name, None)) is int}
        for name, value in list(vars(each).items()):  # a setting for each block
            if isinstance(value, list) and len(value) in own.values() and "layer" in name:
                setattr(each, name, value[:layers])
        for name, depth in own.items():
            with suppress(AttributeError, NotImplementedError):  # it follows from another
                setattr(each, name, min(depth, layers))
        depths += own.values()
    if not depths:
        raise UsageError(f"{spec} states no number of blocks, so it cannot be cut; check it whole")
    return max(depths)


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
    if hasattr(loader, "from_config"):  # an Auto class
        return loader.from_config(
            config,
            trust_remote_code=bool(options.get("trust_remote_code")),
            **_with_dtype_as_known(building),
        )
    return loader._from_config(config, **_with_dtype_as_known(building))


def source_of(model: Any) -> tuple[str, dict[str, Any]]:
    """The folder or name that a model was loaded from, if any, and the options for the hub."""
    return _SOURCES.get(model, (model.name_or_path, {}))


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
        # Left unsaid, transformers would ask at the terminal.
        return transformers.AutoConfig.from_pretrained(
            target, **{"trust_remote_code": False, **where}
        )
    except (OSError, ValueError) as error:
        why = first_line(error)
    try:
        stored, _ = transformers.PretrainedConfig.get_config_dict(target, **where)
    except (OSError, ValueError):
        stored = {}
    if "AutoConfig" in stored.get("auto_map", ()) and not where.get("trust_remote_code"):
        raise UsageError(
            f"{spec} needs code of its own; if you trust it, give the option trust_remote_code=True"
        )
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
