"""The plain settings in a model's config, wherever they are nested."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

from .programs import is_literal

# These choose what is returned or how it is trained, and change no output's values.
_INERT = ("_", "output_", "return_", "use_cache", "initializer", "transformers_version")


class ConfigField(NamedTuple):
    name: str  # dotted, from the outermost config
    table: dict[str, Any]  # that holds it
    key: str

    @property
    def value(self) -> Any:
        return self.table[self.key]


def fields_of(holder: Any, prefix: str = "") -> Iterator[ConfigField]:
    """With the entries of its dicts and inner configs, as `rope_parameters.rope_theta`."""
    table = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    for key, value in table.items():
        if not isinstance(key, str) or key.startswith(_INERT):
            continue
        if is_literal(value):
            yield ConfigField(prefix + key, table, key)
        elif isinstance(value, dict) or type(value).__name__.endswith(("Config", "Args")):
            yield from fields_of(value, f"{prefix}{key}.")


def set_field(config: Any, name: str, value: Any) -> None:
    for field in list(fields_of(config)):
        if field.name == name:
            field.table[field.key] = value
