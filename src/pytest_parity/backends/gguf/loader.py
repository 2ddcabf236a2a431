"""`gguf:FILE`. It imports llama.cpp only once it knows that the binding is there."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from ... import backends
from ...core.settings import is_metadata
from ...errors import UsageError
from ...formats.checkpoint import reading
from ...formats.gguf_header import Header
from ..loaders import NAME_THE_INTERPRETER, check_options, require_file

ENVIRONMENT = "parity env DIR llama-cpp-python jinja2"


def load(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    """Options other than `n_ctx` and `exact_gelu` take the place of the file's metadata."""
    spec = f"gguf:{target}"
    require_file(spec, target)
    if not backends.importable("llama_cpp"):
        raise UsageError(
            f"{spec}: llama-cpp-python is not installed in {sys.executable}; install the [gguf] "
            f"extra, which compiles it, or run `{ENVIRONMENT}` and {NAME_THE_INTERPRETER}"
        )
    from .header import read_header
    from .model import GgufModel

    with reading(Path(target)):
        file = read_header(Path(target))
    _check_names(spec, file, options)
    for key, value in options.items():
        _check_type(spec, file, key, value)
    context = options.pop("n_ctx", None)
    if context is not None and not (type(context) is int and context > 0):
        raise UsageError(f"{spec}: n_ctx={context!r} is no length; give a number of tokens")
    exact_gelu = options.pop("exact_gelu", False)
    if type(exact_gelu) is not bool:
        raise UsageError(f"{spec}: exact_gelu={exact_gelu!r}; give True or False")
    return GgufModel(file, options, context, exact_gelu)


def _check_names(spec: str, file: Header, options: dict[str, Any]) -> None:
    """A key of the architecture's may be given even if the file leaves it at its default."""
    prefix = f"{file.architecture}."
    others = [name for name in options if not (name.startswith(prefix) and is_metadata(name))]
    check_options(spec, others, [*file.settings, f"{prefix}pooling_type", "n_ctx", "exact_gelu"])


def _check_type(spec: str, file: Header, key: str, value: Any) -> None:
    """llama.cpp would pass over a value of another type than the file's."""
    if key in file.settings:
        example = file.settings[key]
    elif type(value) is str:  # of a key that the file lacks, only text is known to be wrong
        example = 0.0
    else:
        return
    is_whole_for_float = type(example) is float and type(value) is int
    if type(value) is not type(example) and not is_whole_for_float:
        raise UsageError(f"{spec}: {key}={value!r} is of the wrong type; give one like {example}")
