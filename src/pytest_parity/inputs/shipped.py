"""A model as it ships: what it takes, its folder, its tokenizers and its code."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from ..backends import conventions
from ..backends.conventions import Interface, Slot
from ..backends.shipments import Code, Loading, Shipment
from ..core.roles import Role
from ..phrases import listed
from ..sides.proxy import own_function
from ..sides.recorded import archive_of
from ..sides.recordings.scopes import Unanswered, Unavailable, off_the_record
from . import samples

ROWS = 2
# A recording has this for its folder's path, which would mean nothing on another machine.
RECORDED_ADDRESS = "a recording"


class ShippedModel:
    """It is asked through its library's convention, wherever it lives."""

    def __init__(self, label: str, model: Any) -> None:
        self.label, self.model = label, model
        self.archive = archive_of(model).pinned()
        self.broken: dict[str, str] = {}  # why its tokenizer or its processor does not load
        self._preprocessed: dict[Role, dict[str, Any]] = {}
        declared = Interface(*self._recall("interface", conventions.describe))
        self.interface = declared._replace(slots=tuple(Slot(*slot) for slot in declared.slots))

    def function(self, function: Any) -> Any:
        return own_function(function, self.model)

    @cached_property
    def shipment(self) -> Shipment:
        return Shipment(*self._recall("shipment", conventions.shipment, _without_address))

    def spare(self, globs: Iterable[str]) -> None:
        """Takes these weights out of the inventory, as the user has asked."""
        spare = (*self.shipment.spare_weights, *globs)
        self.shipment = self.shipment._replace(spare_weights=spare)

    @cached_property
    def loading(self) -> Loading:
        return Loading(*self._recall("loading", conventions.loading))

    @cached_property
    def code(self) -> Code:
        return Code(*self._recall("code", conventions.code))

    @cached_property
    def uses(self) -> list[str]:
        """What its library does with it beside the forward pass."""
        with off_the_record():
            return list(self._recall("uses", conventions.uses))

    @cached_property
    def bytes_per_position(self) -> int | None:
        """Of its cache. None if that cannot have holes."""
        size: int | None = self._recall("bytes of a position", conventions.spread_cost)
        return size

    def file(self, name: str) -> Path | None:
        """By its path within the model's folder. A recording has no files."""
        with off_the_record():
            path = self.function(conventions.file_beside)(self.model, name)
        return Path(path) if path else None

    @cached_property
    def tokenizers(self) -> dict[str, Any]:
        return self._optional("tokenizer", conventions.tokenizers)

    @cached_property
    def stored_tokenizer(self) -> Any:
        """Just as its file describes it, or None."""
        with self.archive.asking():
            return self.function(conventions.stored_tokenizer)(self.model)

    def tokenizer_settings(self, name: str) -> dict[str, Any]:
        with self.archive.asking():
            return dict(self.function(conventions.settings_of_tokenizer)(self.tokenizers[name]))

    def preprocess(self, slot: Slot) -> dict[str, Any]:
        """What its processor makes of our pictures, or of our speech."""
        role = slot.role
        if role not in self._preprocessed:
            make = samples.picture if role == "image" else samples.speech
            raw = [make(row) for row in range(ROWS)]
            self._preprocessed[role] = self._optional(
                "processor", conventions.preprocess, role, raw
            )
        return self._preprocessed[role]

    def preprocessor_settings(self, slot: Slot) -> dict[str, dict[str, Any]]:
        return self._optional("processor", conventions.preprocessor_settings, slot.role)

    @cached_property
    def processor_program(self) -> str:
        return str(self._recall("processor's program", conventions.processor_program))

    @cached_property
    def prompter(self) -> Any:
        """A `Prompter`, or None. A recording has none to ask, so it raises `Unavailable`."""
        with off_the_record():
            return self.function(conventions.prompter)(self.model)

    def has_input(self, name: str) -> bool:
        return any(slot.name == name for slot in self.interface.slots)

    def takes(self, role: str) -> str | None:
        return next((slot.name for slot in self.interface.slots if slot.role == role), None)

    def _recall(self, label: str, function: Any, redact: Callable[[Any], Any] | None = None) -> Any:
        return self.archive.recall(label, lambda: self.function(function)(self.model), redact)

    def _optional(self, part: str, function: Any, *args: Any) -> dict[str, Any]:
        try:
            with self.archive.asking():
                return dict(self.function(function)(self.model, *args))
        except Unanswered:  # a transcript was made without this part
            return {}
        except Unavailable:
            raise
        except Exception as error:  # the model can be checked without it
            self.broken[part] = str(error).strip().rpartition("\n")[2] or type(error).__name__
            return {}

    def __str__(self) -> str:
        required = [slot for slot in self.interface.slots if slot.required]
        names = [s.name if s.role == "other" else f"{s.name} ({s.role})" for s in required]
        return f"the {self.label} takes {listed(names) or 'nothing'}"


def _without_address(stated: Any) -> Shipment:
    shipment = Shipment(*stated)
    return shipment._replace(address=RECORDED_ADDRESS) if shipment.address else shipment
