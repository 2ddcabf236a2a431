"""Loads a `keras:` spec."""

from __future__ import annotations

import importlib
import os
from typing import Any

from ... import backends
from ...errors import UsageError
from ..loaders import check_options, first_line, require_file


def load(target: str, options: dict[str, Any], warnings: list[str]) -> Any:
    check_options(f"keras:{target}", options, ["custom_objects", "compile", "safe_mode"])
    require_file(f"keras:{target}", target)
    backends.require("keras", "keras")
    legacy = os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in (
        "1",
        "true",
    )  # as TensorFlow asks
    keras = importlib.import_module("tf_keras" if legacy else "keras")
    try:
        return keras.models.load_model(target, **{"compile": False, **options})
    except (TypeError, ValueError, OSError) as error:
        raise UsageError(
            f"keras:{target} did not load ({first_line(error)}). If it has layers "
            "of your own, import their module first, or pass the option custom_objects. "
            "For a file of Keras 2's, install tf-keras and set TF_USE_LEGACY_KERAS=1"
        ) from None
