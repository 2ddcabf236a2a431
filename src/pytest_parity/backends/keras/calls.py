"""How a Keras model is called: with the inputs that it was built on."""

from __future__ import annotations

from typing import Any

import keras

from ...core.roles import role_of
from ...core.trees import leaves
from ..conventions import IMPLIED, Convention, Interface, Slot, implied
from ..outputs import values_in
from .structure import sublayers
from .tensors import dtype_of, ops


class Keras(Convention):
    def interface(self) -> Interface:
        symbols = getattr(self.model, "inputs", None)
        if not symbols:
            slots = super().interface().slots
            built = (getattr(self.model, "_build_shapes_dict", None) or {}).values()
            shape = next(iter(built), None)
            if slots and not slots[0].shape and isinstance(shape, (tuple, list)):
                shape = (None, *shape[1:])
                slots = (Slot(slots[0].name, role_of("", "float32", shape), shape), *slots[1:])
            return Interface("keras", slots)
        return Interface("keras", tuple(map(self._slot, symbols)), rigid=True)

    def _slot(self, symbol: Any) -> Slot:
        name, shape = symbol.name, tuple(symbol.shape)
        layers = [layer for _, layer in sublayers(self.model)]
        tables = [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]
        fed = [
            t
            for t in tables
            if any(
                symbol is each
                for node in t._inbound_nodes
                for each in leaves(node.input_tensors).values()
            )
        ]
        # An input is float32 unless its author said otherwise, even if it holds ids.
        role = role_of(name, "int64" if fed else dtype_of(symbol), shape)
        role = "mask" if role == "padding" else role
        size = next((table.input_dim for table in fed or tables), 0)
        dtype = "int32" if fed and "float" in dtype_of(symbol) else dtype_of(symbol)
        return Slot(name, role, shape, dtype, role not in IMPLIED, size if role != "other" else 0)

    def save(self, folder: str) -> bool:
        self.model.save(f"{folder}/model.keras")
        return False

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        interface = self.interface()
        if not interface.rigid:
            return super().outputs(inputs, wanted)
        given = implied(interface.slots, inputs)
        flat = [ops().convert_to_tensor(given[slot.name]) for slot in interface.slots]
        nested = getattr(self.model, "_inputs_struct", None)
        packed = flat[0] if len(flat) == 1 else flat  # which Keras 2 takes for any structure
        packed = packed if nested is None else keras.tree.pack_sequence_as(nested, flat)
        return values_in(self.model(packed))
