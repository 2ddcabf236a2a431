"""A model as it ships: what it takes, its folder, its tokenizers and its code."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from ..backends import conventions
from ..backends.conventions import Interface, Slot
from ..backends.shipments import Code, Loading, Shipment
from ..phrases import listed
from ..sides.proxy import own_function
from . import samples

ROWS = 2


class ShippedModel:
    """A model, and the functions of its library's convention, wherever it lives."""

    def __init__(self, label: str, model: Any) -> None:
        self.label, self.model = label, model
        self.broken: dict[str, str] = {}  # why its tokenizer or its processor does not load
        told = Interface(*self.function(conventions.describe)(model))
        self.interface = told._replace(slots=tuple(Slot(*slot) for slot in told.slots))

    def function(self, function: Any) -> Any:
        return own_function(function, self.model)

    @cached_property
    def shipment(self) -> Shipment:
        return Shipment(*self.function(conventions.shipment)(self.model))

    def spare(self, globs: Iterable[str]) -> None:
        """Takes these weights out of the inventory, as the user has asked."""
        spare = (*self.shipment.spare_weights, *globs)
        self.shipment = self.shipment._replace(spare_weights=spare)

    @cached_property
    def loading(self) -> Loading:
        return Loading(*self.function(conventions.loading)(self.model))

    @cached_property
    def code(self) -> Code:
        return Code(*self.function(conventions.code)(self.model))

    def file(self, name: str) -> Path | None:
        """By its path within the model's folder."""
        path = self.function(conventions.file_beside)(self.model, name)
        return Path(path) if path else None

    @cached_property
    def tokenizers(self) -> dict[str, Any]:
        return self._optional("tokenizer", conventions.tokenizers)

    def tokenizer_settings(self, name: str) -> dict[str, Any]:
        return dict(self.function(conventions.settings_of_tokenizer)(self.tokenizers[name]))

    def preprocess(self, slot: Slot) -> dict[str, Any]:
        make = samples.picture if slot.role == "image" else samples.speech
        raw = [make(row) for row in range(ROWS)]
        return self._optional("processor", conventions.preprocess, slot.role, raw)

    def preprocessor_settings(self, slot: Slot) -> dict[str, dict[str, Any]]:
        return self._optional("processor", conventions.preprocessor_settings, slot.role)

    def _optional(self, part: str, function: Any, *args: Any) -> dict[str, Any]:
        try:
            return dict(self.function(function)(self.model, *args))
        except Exception as error:  # the model can be checked without it
            self.broken[part] = str(error).strip().rpartition("\n")[2] or type(error).__name__
            return {}

    def has_input(self, name: str) -> bool:
        return any(slot.name == name for slot in self.interface.slots)

    def takes(self, role: str) -> str | None:
        return next((slot.name for slot in self.interface.slots if slot.role == role), None)

    def __str__(self) -> str:
        slots = [slot for slot in self.interface.slots if slot.required]
        takes = [slot.name + f" ({slot.role})" * (slot.role != "other") for slot in slots]
        return f"the {self.label} takes {listed(takes) or 'nothing'}"
