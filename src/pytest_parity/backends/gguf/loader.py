"""`gguf:FILE`. It imports llama.cpp only once it knows that the binding is there."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from ... import backends
from ...core.settings import is_metadata
from ...errors import UsageError
from ...formats.checkpoint import reading
from ..loaders import NAME_THE_INTERPRETER, check_options, require_file

ENVIRONMENT = "parity env DIR llama-cpp-python jinja2"


def load(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    """Options other than `n_ctx` take the place of the file's metadata."""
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
    known = [*file.settings, "n_ctx"]
    own = f"{file.architecture}."  # a key that the file leaves at its default may be given too
    check_options(spec, (n for n in options if not (n.startswith(own) and is_metadata(n))), known)
    for key, value in options.items():  # llama.cpp would pass over one of another type
        stated = file.settings.get(key, value if type(value) is not str else 0.0)
        if type(value) is not type(stated) and (type(stated), type(value)) != (float, int):
            raise UsageError(
                f"{spec}: {key}={value!r} is of the wrong type; give one like {stated}"
            )
    context = options.pop("n_ctx", None)
    if context is not None and not (type(context) is int and context > 0):
        raise UsageError(f"{spec}: n_ctx={context!r} is no length; give a number of tokens")
    return GgufModel(file, options, context)
