"""How a Keras model is called: with the inputs that it was built on."""

from __future__ import annotations

from typing import Any

import keras

from ...core.roles import role_of
from ...core.trees import leaves
from ..conventions import IMPLIED, Convention, Interface, Slot, implied
from ..outputs import values_in
from .releases import built_for, is_a
from .structure import sublayers
from .tensors import dtype_of, ops


class Keras(Convention):
    def interface(self) -> Interface:
        symbols = getattr(self.model, "inputs", None)
        if symbols:
            return Interface("keras", tuple(map(self._slot, symbols)), rigid=True)
        return Interface("keras", self._slots_of_subclass())

    def _slots_of_subclass(self) -> tuple[Slot, ...]:
        """It declares no inputs, but it remembers the shape that it was first called with."""
        slots = super().interface().slots
        shape = built_for(self.model)
        if not slots or slots[0].shape or not isinstance(shape, (tuple, list)):
            return slots
        shape = (None, *shape[1:])
        return (Slot(slots[0].name, role_of("", "float32", shape), shape), *slots[1:])

    def _slot(self, symbol: Any) -> Slot:
        name, shape, dtype = symbol.name, tuple(symbol.shape), dtype_of(symbol)
        tables = self._embeddings()
        fed = [table for table in tables if _feeds(symbol, table)]
        # An input is float32 unless its author said otherwise, even if it holds ids.
        if fed and "float" in dtype:
            dtype = "int32"
        role = role_of(name, "int64" if fed else dtype, shape)
        if role == "padding":
            role = "mask"
        size = 0
        if tables and role != "other":
            size = (fed or tables)[0].input_dim
        return Slot(name, role, shape, dtype, required=role not in IMPLIED, size=size)

    def _embeddings(self) -> list[Any]:
        layers = (layer for _, layer in sublayers(self.model))
        return [layer for layer in layers if is_a(layer, "Embedding")]

    def save(self, folder: str) -> bool:
        self.model.save(f"{folder}/model.keras")
        return False

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        interface = self.interface()
        if not interface.rigid:
            return super().outputs(inputs, wanted)
        given = implied(interface.slots, inputs)
        flat = [ops().convert_to_tensor(given[slot.name]) for slot in interface.slots]
        return values_in(self.model(self._packed(flat)))

    def _packed(self, flat: list[Any]) -> Any:
        """In the structure of the model's own inputs. Keras 2 takes a list for any structure."""
        structure = getattr(self.model, "_inputs_struct", None)
        if structure is not None:
            return keras.tree.pack_sequence_as(structure, flat)
        return flat[0] if len(flat) == 1 else flat


def _feeds(symbol: Any, layer: Any) -> bool:
    inputs = leaves([node.input_tensors for node in layer._inbound_nodes])
    return any(tensor is symbol for tensor in inputs.values())
