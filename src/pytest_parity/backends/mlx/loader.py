"""`mlx:FOLDER`, through mlx-lm, which also reads transformers' folders as they are."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ... import backends
from ...errors import UsageError, first_line
from ..config_limits import require_sane
from ..hf_folders import HfFolder
from ..loaders import check_options

FOLDER = "_parity_folder"  # the attribute that says where a model's tokenizer lies
TRUSTED = "_parity_trusted"  # and whether that may run code of its own
_DTYPES = ("float32", "float16", "bfloat16")
_FILES = ["*.json", "model*.safetensors", "*.model", "*.txt", "*.jinja"]


def load(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    """Options other than `dtype` and `trust_remote_code` change the config."""
    backends.require("mlx_lm", "mlx")
    import mlx.core as mx
    from mlx_lm import utils

    spec = f"mlx:{target}"
    dtype = str(options.pop("dtype", "")).rpartition(".")[2]  # a name, or one such as mx.float16
    trusted = bool(options.pop("trust_remote_code", False))
    if dtype not in ("", *_DTYPES):
        raise UsageError(f"{spec}: dtype={dtype!r} is unknown; give one of {', '.join(_DTYPES)}")
    folder = _folder(spec, target, trusted)
    require_sane(spec, {**HfFolder(str(folder)).table("config.json"), **options})
    try:
        model, _ = utils.load_model(folder, model_config=options, trust_remote_code=trusted)
    except (Exception, SystemExit) as error:  # it has no type for a folder that it cannot use
        raise UsageError(
            f"{spec}: mlx-lm cannot load it ({first_line(error)}); name a folder with "
            "config.json and safetensors, of an architecture that mlx-lm has"
        ) from None
    known = {*utils.load_config(folder), *vars(getattr(model, "args", model))}
    check_options(spec, options, [*sorted(known), "dtype", "trust_remote_code"])
    if dtype:
        model.set_dtype(getattr(mx, dtype))
    setattr(model, FOLDER, str(folder))
    setattr(model, TRUSTED, trusted)
    return model


def _folder(spec: str, target: str, trusted: bool) -> Path:
    if os.path.isdir(target):
        return Path(target).absolute()
    from huggingface_hub import snapshot_download

    patterns = [*_FILES, "*.py"] if trusted else _FILES
    try:
        return Path(snapshot_download(target, allow_patterns=patterns))
    except Exception as error:
        raise UsageError(
            f"{spec}: there is no such folder, and the hub gives none ({first_line(error)}); "
            "check the name"
        ) from None
