"""Loads an `hf:` spec with transformers, or with diffusers or peft if it is theirs."""

from __future__ import annotations

import copy
import difflib
import inspect
import os
import weakref
from contextlib import contextmanager, nullcontext
from typing import Any, Iterator

from ... import backends
from ...errors import UsageError, first_line
from ..config_limits import require_room, require_sane, require_shards_inside
from ..hf_folders import AdapterFolder, HfFolder, folder_in
from ..loaders import IF_TRUSTED, check_options, some
from . import diffusers_loader, hf_classes, hf_depth, peft_loader
from .loading import loading_of, note_cut, note_guess, note_loading, same_draws, size_of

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
_FOLDERS: weakref.WeakKeyDictionary[Any, HfFolder] = weakref.WeakKeyDictionary()
_MODEL_OPTIONS = (
    "attn_implementation",
    "experts_implementation",
    "dtype",
    "device_map",
    "variant",
    "use_safetensors",
)
# difflib's ratio, above which an unknown option is taken for a slip of the keyboard.
_MISSPELT = 0.8


def load(target: str, options: dict[str, Any], warnings: list[str], task: str = "") -> Any:
    """With a `task`, transformers' class for that is built, whichever the config names."""
    backends.require("transformers", "hf")
    backends.require("torch", "hf")
    blank = options.pop("blank", None)
    where = _only(options, _HUB_OPTIONS)
    require_sane(f"hf:{target}", options)
    folder = HfFolder(absolute(target), where)
    if not blank and peft_loader.holds_only_an_adapter(folder):
        return _with_adapter(folder, options, warnings, task)
    index = diffusers_loader.index_of(target, _only(where, _PLACE))
    if index:
        model = diffusers_loader.load(target, index, options, warnings, blank=bool(blank))
    else:
        model = _of_transformers(target, options, blank, warnings, task)
    note_folder(model, folder)
    return model


def absolute(target: str) -> str:
    """A name on the hub stays as it is."""
    return os.path.abspath(target) if os.path.isdir(target) else target


def _with_adapter(folder: HfFolder, options: dict[str, Any], warnings: list[str], task: str) -> Any:
    adapter = peft_loader.open_adapter(folder, options)
    base_name, for_the_base = adapter.base_name, adapter.options_of_the_base
    where = _only(for_the_base, _HUB_OPTIONS)
    try:
        # What the base lacks, such as a new head, the adapter may hold. The inventory will tell.
        with _quietly():
            base = _of_transformers(base_name, for_the_base, None, [], task or adapter.task)
    except UsageError as error:
        raise UsageError(
            f"hf:{folder.target} is a PEFT adapter, and its base did not load: {error}. "
            "To name another, give the option base=FOLDER"
        ) from None
    base_folder = HfFolder(absolute(base_name), where)
    model = peft_loader.adapted(base, adapter)
    for holder in (base, model):
        note_folder(holder, AdapterFolder(folder.target, options, base_folder))
    if unloaded := loading_of(model).unloaded:
        warnings.append(f"hf:{folder.target} has no values for {some(unloaded)}: left at random")
    return model


def _only(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _of_transformers(
    target: str, options: dict[str, Any], blank: Any, warnings: list[str], task: str
) -> Any:
    """`blank` asks for random weights. It is true, or the task to build the model for."""
    spec, where = f"hf:{target}", _only(options, _HUB_OPTIONS)
    config = _config_for(target, options.get("config"), where)
    kept_blocks = options.pop("layers", None)
    is_cut = kept_blocks is not None
    if is_cut:
        depths = hf_depth.keep_first(spec, config, kept_blocks)
        _hand_over(config, options)
    if task and "architectures" not in options:
        _name_the_class_for(task, config, options)
    architecture = _architecture(spec, config, options, blank)
    model_class = _model_class(spec, config, architecture, options)
    if blank:
        require_room(spec, _size(spec, model_class.loader, config, options), None)
        return _blank(spec, model_class.loader, config, options)

    _require_sound_folder(target, model_class.loader, config, options)
    with _quietly() if is_cut else nullcontext():  # it would list each weight left out
        model, report = _pretrained(target, model_class.loader, config, options)
    if model_class.own_code:
        hf_classes.require_own(model, model_class.own_code, target, where)

    unloaded = note_loading(model, report)
    if unloaded:
        warnings.append(f"{spec} has no values for {some(unloaded)}: left at random")
    if architecture is None:
        note_guess(model)
    if is_cut:
        note_cut(model, kept_blocks, depths)
        warnings += _blocks_left_out(spec, kept_blocks, depths)
    else:
        warnings += _other_class(spec, architecture, model, report["unexpected_keys"])
    warnings += _substitutions(target, model, config, options)
    return model


def _config_for(target: str, given: Any, where: dict[str, Any]) -> Any:
    """The option `config` may be an object, or the path of another than the checkpoint's."""
    if hasattr(given, "model_type"):
        return given
    path = target if given is None else os.fspath(given)
    return _hf_config(f"hf:{target}", path, where)


def _hand_over(config: Any, options: dict[str, Any]) -> None:
    """Has the loader take this config. It then applies no settings, so they go in here."""
    names = [name for name in options if name != "dtype" and hasattr(config, name)]
    config.update({name: options.pop(name) for name in names})
    options["config"] = config


def _name_the_class_for(task: str, config: Any, options: dict[str, Any]) -> None:
    name = hf_classes.for_task(config, task)
    if name and [name] != config.architectures:
        options["architectures"] = [name]
        if hasattr(options.get("config"), "model_type"):
            _hand_over(config, options)


def _architecture(spec: str, config: Any, options: dict[str, Any], blank: Any) -> str | None:
    """The name of the class to build. None if nothing names one."""
    listed = options.get("architectures", config.architectures)
    if isinstance(listed, str):
        raise UsageError(f"{spec}: architectures is a list; write [{listed!r}]")
    if listed:
        return str(listed[0])
    return hf_classes.for_task(config, blank) if isinstance(blank, str) else None


def _model_class(
    spec: str, config: Any, architecture: str | None, options: dict[str, Any]
) -> hf_classes.ModelClass:
    try:
        return hf_classes.choose(config, architecture, bool(options.get("trust_remote_code")))
    except UsageError as error:
        raise UsageError(f"{spec}: {error}") from None


def _pretrained(target: str, loader: Any, config: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The model, and the library's report on its checkpoint."""
    spec = f"hf:{target}"
    known = [*_HUB_OPTIONS, *_MODEL_OPTIONS, *vars(config)]
    try:
        given = _with_dtype_as_known(options)
        with same_draws():
            model, report = loader.from_pretrained(target, output_loading_info=True, **given)
    except Exception as error:  # each file format has a type of its own
        if isinstance(error, TypeError):  # as for an unknown option, which gets a better message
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


def _require_sound_folder(target: str, loader: Any, config: Any, options: dict[str, Any]) -> None:
    spec, folder = f"hf:{target}", folder_in(target, options)
    require_shards_inside(folder)
    if os.path.isdir(folder):  # the size of a hub's files is not known yet
        require_room(spec, _size(spec, loader, config, options), folder)


def _size(spec: str, loader: Any, config: Any, options: dict[str, Any]) -> int:
    settings = {name: value for name, value in options.items() if name in vars(config)}
    settings["trust_remote_code"] = options.get("trust_remote_code")

    def build() -> Any:
        with _quietly():
            return _blank(spec, loader, copy.deepcopy(config), settings)

    return size_of(build)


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
    for_the_loader = (*_HUB_OPTIONS, *_MODEL_OPTIONS, "config")
    settings = {name: value for name, value in options.items() if name not in for_the_loader}
    check_options(spec, settings, vars(config))
    config.update(settings)
    vars(config).pop("quantization_config", None)  # its weights will be floats
    building = _with_dtype_as_known(_only(options, _BUILDING))
    if hasattr(loader, "from_config"):  # an Auto class
        trusted = bool(options.get("trust_remote_code"))
        return loader.from_config(config, trust_remote_code=trusted, **building)
    return loader._from_config(config, **building)


def note_folder(model: Any, folder: HfFolder) -> None:
    _FOLDERS[model] = folder


def folder_of(model: Any) -> HfFolder | None:
    """The one that a model was loaded from, on disk or on the hub."""
    if model in _FOLDERS:
        return _FOLDERS[model]
    target = getattr(model, "name_or_path", None)  # the user loaded it
    return HfFolder(str(target)) if target else None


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


def _refuse_misspellings(spec: str, model: Any, options: list[str], known: list[str]) -> None:
    """A class that takes any keyword would ignore one."""
    taken = inspect.signature(type(model).__init__).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
        known = [*known, *taken, *inspect.signature(model.from_pretrained).parameters]
        near = [key for key in options if difflib.get_close_matches(key, known, 1, _MISSPELT)]
        check_options(spec, near, known)


def _blocks_left_out(spec: str, kept_blocks: int, depths: dict[str, int]) -> Iterator[str]:
    total = max(depths.values())
    if kept_blocks < total:
        yield f"only the first {kept_blocks} of {total} blocks of {spec} were loaded"


def _other_class(spec: str, architecture: str | None, model: Any, unused: Any) -> Iterator[str]:
    """Another class than the named one was built, and it has no place for some tensors."""
    built = type(model).__name__
    if architecture not in (None, built) and unused:
        yield f"{spec} names {architecture}, and {built} does not use {some(unused)}"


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
