"""Builds the model that a spec names, with that framework's own loader."""

from __future__ import annotations

import argparse
import difflib
import importlib
import inspect
import os
import pickle
import sys
from contextlib import suppress
from typing import Any, Callable, Iterable, Iterator, Mapping

from .. import frameworks
from ..errors import UsageError, suggest
from . import hf_classes

FAIRSEQ_ENV = "parity env .envs/fairseq python=3.10 fairseq pytorch-cpu"


def load(scheme: str, target: str, options: dict[str, Any]) -> tuple[Any, list[str]]:
    """The model in eval mode, and anything that the user should be warned of."""
    warnings: list[str] = []
    with frameworks.keeping_rng():
        model = LOADERS[scheme](target, dict(options), warnings)
    adapter = frameworks.of_model(model)
    if adapter and callable(getattr(model, "eval", None)):
        model.eval()
    return model, warnings


def resolve(target: str) -> Any:
    """The object that "package.module:name" names."""
    module_name, _, name = target.partition(":")
    if not name or not all(module_name.split(".")):
        raise UsageError(f"py:{target} names no function; write py:package.module:function")
    try:
        found = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"py:{target}: {sys.executable} has no module {error.name!r}; check the spelling, "
            "and install it there or put its folder on the path"
        ) from None
    for part in name.split("."):
        if not hasattr(found, part):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise UsageError(f"py:{target}: there is no {part!r}; {suggest(part, public)}")
        found = getattr(found, part)
    return found


def check_options(spec: str, options: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for option in options:
        if option not in known:
            remedy = suggest(option, known) if known else "it takes none"
            raise UsageError(f"{spec}: unknown option {option!r}; {remedy}")


def require_file(spec: str, path: str) -> None:
    if not os.path.exists(path):
        raise UsageError(f"{spec}: there is no file {os.path.abspath(path)}; check the path")


def _python(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    factory = resolve(target)
    if frameworks.of_model(factory) or not callable(factory):
        raise UsageError(f"py:{target} is not a factory; name a function that returns the model")
    _check_call(f"py:{target}", factory, options)
    model = factory(**options)
    if model is None:
        raise UsageError(f"py:{target} returned None; make it return the model")
    return model


def _check_call(spec: str, factory: Any, options: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(factory)
    except ValueError:  # a function in C need not have one
        return
    if all(each.kind is not each.VAR_KEYWORD for each in signature.parameters.values()):
        check_options(spec, options, signature.parameters)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise UsageError(f"{spec} cannot be called ({error}); give it as an option") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def _hugging_face(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    frameworks.require("transformers", "hf")
    frameworks.require("torch", "hf")
    spec = f"hf:{target}"
    where = {key: options[key] for key in _HUB_OPTIONS if key in options}
    config: Any = options.get("config")
    if not hasattr(config, "model_type"):  # it may be given as an object or as a path
        config = _hf_config(spec, os.fspath(config or target), where)
    architecture = _architecture(spec, options.get("architectures", config.architectures))
    try:
        choice = hf_classes.choose(config, architecture, bool(options.get("trust_remote_code")))
    except UsageError as error:
        raise UsageError(f"{spec}: {error}") from None
    known = [*_HUB_OPTIONS, *_MODEL_OPTIONS, *vars(config)]
    try:
        given = _with_dtype_as_known(options)
        model, info = choice.loader.from_pretrained(target, output_loading_info=True, **given)
    except Exception as error:  # each file format has a type of its own
        if "unexpected keyword" in str(error):
            check_options(spec, options, known)
        raise UsageError(
            f"{spec} did not load ({_first_line(error)}); check its files and the options"
        ) from error
    _refuse_misspellings(spec, model, [key for key in options if not hasattr(config, key)], known)
    if choice.own_code:
        hf_classes.require_own(model, choice.own_code, target, where)
    mismatched = [key if isinstance(key, str) else key[0] for key in info["mismatched_keys"]]
    if random := [*info["missing_keys"], *mismatched]:
        warnings.append(f"{spec} has no values for {_some(random)}: left at random")
    built = type(model).__name__
    if architecture not in (None, built) and (unused := info["unexpected_keys"]):
        warnings.append(f"{spec} names {architecture}, and {built} does not use {_some(unused)}")
    warnings += _substitutions(target, model, config, options)
    return model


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
_MODEL_OPTIONS = ("attn_implementation", "experts_implementation", "dtype", "device_map", "variant")
# difflib's ratio, above which an unknown option is taken for a slip of the keyboard.
_MISSPELT = 0.8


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
        return transformers.AutoConfig.from_pretrained(target, **where)
    except (OSError, ValueError) as error:
        why = _first_line(error)
    try:
        stored, _ = transformers.PretrainedConfig.get_config_dict(target, **where)
    except (OSError, ValueError):
        stored = {}
    if "AutoConfig" in stored.get("auto_map", ()) and not where.get("trust_remote_code"):
        raise UsageError(
            f"{spec} needs code of its own; if you trust it, give the option trust_remote_code=True"
        )
    if stored:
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
    if has_adapter and not frameworks.importable("peft"):
        yield f"hf:{target} runs without its adapter; install peft"


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")


def _fairseq(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    spec = f"fairseq:{target}"
    check_options(spec, options, ["arg_overrides", "strict"])
    require_file(spec, target)
    try:
        from fairseq import checkpoint_utils
    except Exception as error:  # on a new Python it raises ValueError, not ImportError
        raise UsageError(
            f"{spec}: fairseq does not import in {sys.executable} ({error}). Build an environment "
            f"for it with `{FAIRSEQ_ENV}`, and give the interpreter that this prints as "
            "reference_python= in the marker, or python= to load()"
        ) from None
    # The checkpoint holds configuration objects, which torch 2.6 and later refuse by default.
    variable = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
    unset = variable not in os.environ
    os.environ.setdefault(variable, "1")
    try:
        models, config, _ = checkpoint_utils.load_model_ensemble_and_task([target], **options)
    except FileNotFoundError as error:
        raise UsageError(
            f"{spec} needs {error.filename or error}, which is missing; name the folder that "
            "holds it with the option arg_overrides={'data': FOLDER}"
        ) from None
    except (pickle.UnpicklingError, EOFError, KeyError, RuntimeError, OSError) as error:
        raise UsageError(
            f"{spec} did not load ({type(error).__name__}: {_first_line(error)}); name a whole "
            "checkpoint that fairseq saved, with its configuration"
        ) from None
    finally:
        if unset:
            del os.environ[variable]
    if ignored := set(options.get("arg_overrides") or ()) - set(_settings(config)):
        warnings.append(f"{spec} has no setting {_some(ignored)}, so that override does nothing")
    return models[0]


def _settings(config: Any) -> Iterator[str]:
    """Every key of a fairseq configuration, at any depth."""
    table = vars(config) if isinstance(config, argparse.Namespace) else config
    for key in table if isinstance(table, Mapping) else ():
        yield key
        with suppress(Exception):  # omegaconf raises for a value that was never filled in
            yield from _settings(table[key])


def _keras(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    check_options(f"keras:{target}", options, ["custom_objects", "compile", "safe_mode"])
    require_file(f"keras:{target}", target)
    frameworks.require("keras", "keras")
    import keras

    try:
        return keras.models.load_model(target, **{"compile": False, **options})
    except (TypeError, ValueError, OSError) as error:
        raise UsageError(
            f"keras:{target} did not load ({_first_line(error)}). If it has layers "
            "of your own, import their module first, or pass the option custom_objects"
        ) from None


def _onnx(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    spec = f"onnx:{target}"
    check_options(spec, options, ["providers"])
    require_file(spec, target)
    frameworks.require("onnx", "onnx")
    frameworks.require("onnxruntime", "onnx")
    from .onnx import OnnxModel, providers

    asked = providers.parse(spec, options.get("providers", providers.CPU))
    model = OnnxModel(target, asked)
    warnings += model.warnings
    return model


LOADERS: dict[str, Callable[[str, dict[str, Any], list[str]], Any]] = {
    "hf": _hugging_face,
    "fairseq": _fairseq,
    "keras": _keras,
    "onnx": _onnx,
    "py": _python,
}
