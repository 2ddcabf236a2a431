"""Loads a `keras:` spec."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

from ... import backends
from ...errors import UsageError, first_line
from ...formats.checkpoint import reading
from ..loaders import check_options, require_file
from .safety import Inspector
from .saved_configs import saved_configs

_REMEDIES = (
    "If it has layers of your own, import their module first, or pass the option custom_objects. "
    "For a file of Keras 2's, install tf-keras and set TF_USE_LEGACY_KERAS=1"
)


def load(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    check_options(f"keras:{target}", options, ["custom_objects", "compile", "safe_mode"])
    require_file(f"keras:{target}", target)
    backends.require("keras", "keras")
    keras = _release()
    options = {"compile": False, "safe_mode": True, **options}
    if not isinstance(options["safe_mode"], bool):
        raise UsageError(f"keras:{target}: safe_mode={options['safe_mode']!r}; give True or False")
    # A folder, such as a SavedModel, is never loaded by a bare name.
    if options["safe_mode"] and not os.path.isdir(target):
        _refuse_code(Path(target), keras, options)
    try:
        return keras.models.load_model(target, **options)
    except Exception as error:  # a bad config fails in whichever layer it is given to
        raise UsageError(
            f"keras:{target} did not load ({first_line(error)}). {_REMEDIES}"
        ) from None


def _release() -> Any:
    """Keras 2 if the variable asks for it, as TensorFlow itself reads that."""
    is_legacy = os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")
    return importlib.import_module("tf_keras" if is_legacy else "keras")


def _refuse_code(path: Path, keras: Any, options: dict[str, Any]) -> None:
    if not path.is_file():
        raise UsageError(f"keras:{path} is not a regular file; name the saved model itself")
    with reading(path):
        configs = saved_configs(path, compiled=bool(options["compile"]))
    if not configs:
        raise UsageError(
            f"keras:{path} did not load: it holds no model's config, or is cut short; save the "
            "model with `model.save`, or compare its weights with `parity diff`"
        )
    code = Inspector(keras, options.get("custom_objects") or {}).code_in(configs)
    if code:
        raise UsageError(
            f"{path} may run code as it loads: {code}. If you trust it, write keras:{path} with "
            f"the option safe_mode=False. {_REMEDIES}"
        )
