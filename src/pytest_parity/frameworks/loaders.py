"""Builds the model that a spec names, with that framework's own loader."""

from __future__ import annotations

import importlib
import inspect
import os
import pickle
import sys
from typing import Any, Callable, Iterable

from .. import frameworks
from ..errors import UsageError, suggest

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
    import transformers

    where = {key: options[key] for key in _HUB_OPTIONS if key in options}
    try:
        config = transformers.AutoConfig.from_pretrained(target, **where)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"hf:{target} is neither a model folder nor a model that the hub serves; check the "
            f"spelling ({_first_line(error)})"
        ) from None
    architecture = (config.architectures or ["AutoModel"])[0]
    kind = getattr(transformers, architecture, None) or _auto_class(config, architecture)
    try:
        model, info = kind.from_pretrained(target, output_loading_info=True, **options)
    except Exception as error:  # each file format has a type of its own
        if "unexpected keyword" in str(error):
            known = [*_HUB_OPTIONS, "attn_implementation", "dtype", "device_map", *vars(config)]
            check_options(f"hf:{target}", options, known)
        raise UsageError(
            f"hf:{target} did not load ({_first_line(error)}); check its files and the options"
        ) from error
    mismatched = [key if isinstance(key, str) else key[0] for key in info["mismatched_keys"]]
    random = sorted([*info["missing_keys"], *mismatched])
    if random:
        more = f" and {len(random) - 5} more" if len(random) > 5 else ""
        warnings.append(
            f"hf:{target} has no values for {', '.join(random[:5])}{more}: left at random"
        )
    return model


_HUB_OPTIONS = (
    "revision",
    "subfolder",
    "token",
    "cache_dir",
    "local_files_only",
    "trust_remote_code",
)


def _auto_class(config: Any, architecture: str) -> Any:
    """The Auto class for an architecture whose code ships with the checkpoint."""
    import transformers

    for auto, name in getattr(config, "auto_map", {}).items():
        if str(name).endswith(f".{architecture}"):
            return getattr(transformers, auto)
    raise UsageError(
        f"transformers {transformers.__version__} has no class {architecture}; upgrade it, or "
        "build the model in a py: factory"
    )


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
        models, _, _ = checkpoint_utils.load_model_ensemble_and_task([target], **options)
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
    return models[0]


def _keras(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    check_options(f"keras:{target}", options, ["custom_objects", "compile", "safe_mode"])
    require_file(f"keras:{target}", target)
    frameworks.require("keras", "keras")
    import keras

    try:
        return keras.saving.load_model(target, **{"compile": False, **options})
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
    import onnxruntime

    from .onnx import OnnxModel

    asked = options.get("providers", "CPUExecutionProvider")
    providers = [asked] if isinstance(asked, str) else list(asked)
    available = onnxruntime.get_available_providers()
    for name in (each if isinstance(each, str) else each[0] for each in providers):
        if name not in available:  # the runtime would fall back on the CPU, and that would pass
            raise UsageError(f"{spec}: onnxruntime has no {name} here, only {', '.join(available)}")
    return OnnxModel(target, providers)


LOADERS: dict[str, Callable[[str, dict[str, Any], list[str]], Any]] = {
    "hf": _hugging_face,
    "fairseq": _fairseq,
    "keras": _keras,
    "onnx": _onnx,
    "py": _python,
}
