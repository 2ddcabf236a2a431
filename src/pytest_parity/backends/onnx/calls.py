"""How an ONNX graph is called: with the inputs that it declares, and an empty cache."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ...core.roles import role_of
from ..conventions import IMPLIED, Convention, Interface, Slot, implied

# As transformers' exporters name a cache on its way in and out.
_PAST, _PRESENT = re.compile(r"^past(_key_values)?"), "present"
_BRANCH = "use_cache_branch"


class Onnx(Convention):
    def interface(self) -> Interface:
        slots = tuple(map(self._slot, self.model.input_names))
        decodes = any(_PAST.match(slot.name) for slot in slots)
        return Interface("onnx", slots, decodes=decodes, rigid=True)

    def _slot(self, name: str) -> Slot:
        graph = self.model.graph
        declared = graph.inputs[name].tensor_type
        shape = tuple(each.dim_value or None for each in declared.shape.dim)
        dtype = graph.numpy_type(declared.elem_type).name if declared.elem_type else "object"
        role = role_of(name, dtype, shape)
        takers = (graph.nodes[index] for index in graph.users[name])
        tables = [
            n.input[0] for n in takers if n.op_type == "Gather" and n.input[0] in graph.stored
        ]
        optional = role in IMPLIED or name == _BRANCH or bool(_PAST.match(name))
        return Slot(
            name, role, shape, dtype, not optional, graph.shape(tables[0])[0] if tables else 0
        )

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        found = self._run(inputs, {}, 0)
        return {name: each for name, each in found.items() if not name.startswith(_PRESENT)}

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        seen, tokens = state.get("seen", 0), inputs[name]
        found = self._run({**inputs, name: tokens[:, seen:]}, state.get("cache", {}), seen)
        past = {
            each: _PAST.sub(_PRESENT, each) for each in self.model.input_names if _PAST.match(each)
        }
        if past and all(each in found for each in past.values()):
            state.update(seen=tokens.shape[1], cache={k: found[v] for k, v in past.items()})
        return found.get("logits", found[0])[:, -1]

    def _run(self, inputs: dict[str, Any], cache: dict[str, Any], seen: int) -> Any:
        slots = self.interface().slots
        given = implied(slots, inputs, seen)
        rows = len(next(iter(inputs.values())))
        for slot in (slot for slot in slots if slot.name not in given):
            empty = [size or (0 if axis else rows) for axis, size in enumerate(slot.shape)]
            default = (
                np.array([bool(cache)]) if slot.name == _BRANCH else np.zeros(empty, slot.dtype)
            )
            given[slot.name] = cache.get(slot.name, default)
        return self.model(**given)
