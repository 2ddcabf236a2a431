"""The plain settings in a model's config, wherever they are nested."""

from __future__ import annotations

from typing import Any, Iterator

from .programs import is_literal

# These choose what is returned or how it is trained, and change no output's values.
_INERT = ("_", "output_", "return_", "use_cache", "initializer", "transformers_version")


def fields_of(holder: Any, prefix: str = "") -> Iterator[tuple[str, dict[str, Any], str]]:
    """With the entries of its dicts and inner configs, as `rope_parameters.rope_theta`."""
    table = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    for key, value in table.items():
        if not isinstance(key, str) or key.startswith(_INERT):
            continue
        if is_literal(value):
            yield prefix + key, table, key
        elif isinstance(value, dict) or type(value).__name__.endswith(("Config", "Args")):
            yield from fields_of(value, f"{prefix}{key}.")
