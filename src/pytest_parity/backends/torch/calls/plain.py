"""A torch module of no known library, of which only its signature tells."""

from __future__ import annotations

import re

from ...conventions import Convention
from ...shipments import Shipment

_CACHE = re.compile(r"(?!use_)(.*_)?(past|cache|kv)(_.*)?")


class PlainModule(Convention):
    def shipment(self) -> Shipment:
        slots = self.interface().slots
        optional = [slot.name for slot in slots if not slot.required and slot.role == "other"]
        return Shipment(
            optional_inputs=tuple(name for name in optional if "mask" in name),
            own_cache=tuple(filter(_CACHE.fullmatch, optional)),
        )
