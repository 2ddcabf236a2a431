"""How an ONNX graph is called: with the inputs that it declares, and an empty cache."""

from __future__ import annotations

import os
import re
from typing import Any

import numpy as np

from ...core import deployed
from ...core.roles import role_of
from ...errors import UsageError
from ..conventions import IMPLIED, Convention, Interface, Slot, implied
from ..hf_folders import PROCESSOR_FILES, HfFolder
from ..reading_code import digest_of
from ..shipments import Code, Shipment
from ..tokenizers import FILES
from .branches import branching

# As transformers' exporters name a cache on its way in and out.
_PAST, _PRESENT = re.compile(r"^past(_key_values)?"), re.compile(r"^present(_key_values)?")
_BRANCH = "use_cache_branch"
# A stored value of up to so many elements may be part of the code, as an axis or an epsilon is.
_CONSTANT = 16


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
        return {name: each for name, each in found.items() if not _PRESENT.match(name)}

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        seen, tokens = state.get("seen", 0), inputs[name]
        found = self._run({**inputs, name: tokens[:, seen:]}, state.get("cache", {}), seen)
        past = self._cache()
        if past and all(past.values()):
            state.update(seen=tokens.shape[1], cache={k: found[v] for k, v in past.items()})
        return found.get("logits", found[0])[:, -1]

    def _cache(self) -> dict[str, str]:
        """Each input of the cache, with the output that fills it, or an empty name."""
        outputs = filter(_PRESENT.match, self.model.output_names)
        by_ending = {_PRESENT.sub("", name): name for name in outputs}
        inputs = filter(_PAST.match, self.model.input_names)
        return {name: by_ending.get(_PAST.sub("", name), "") for name in inputs}

    def folder(self) -> HfFolder | None:
        """An exporter leaves its files beside the graph, or above a subfolder named `onnx`."""
        here = os.path.dirname(os.path.abspath(self.model.graph.path))
        above = [os.path.dirname(here)] if os.path.basename(here) == "onnx" else []
        for folder in map(HfFolder, (here, *above)):
            has_files = any(map(folder.file, (*FILES, *PROCESSOR_FILES)))
            if has_files or folder.file("config.json"):
                return folder
        return None

    def shipment(self) -> Shipment:
        shipment, folder = super().shipment(), self.folder()
        settings = dict(shipment.deployed)
        if folder and folder.file("generation_config.json"):
            settings["generation"] = deployed.generation(folder.table("generation_config.json"))
        config = folder.table("config.json") if folder else {}
        if "id2label" in config or deployed.has_labels(str(config.get("architectures"))):
            settings["labels"] = deployed.labels(config)
        return shipment._replace(
            deployed=settings,
            branches=tuple(branching(self.model.graph, known_switch=_BRANCH)),
            unfed_cache=tuple(name for name, output in self._cache().items() if not output),
            is_export=True,
        )

    def code(self) -> Code:
        graph = self.model.graph
        steps = [*graph.nodes, *graph.proto.functions, *graph.proto.opset_import]
        small = [name for name in graph.stored if graph.size(name) <= _CONSTANT]
        constants = [(name, graph.value(name).tobytes()) for name in small]
        return Code(digest_of(each.SerializeToString() for each in steps), digest_of(constants))

    def _run(self, inputs: dict[str, Any], cache: dict[str, Any], seen: int) -> Any:
        slots = self.interface().slots
        given = implied(slots, inputs, seen)
        rows = len(next(iter(inputs.values())))
        for slot in (slot for slot in slots if slot.name not in given):
            if slot.name != _BRANCH and all(slot.shape[1:]):
                raise UsageError(
                    f"the graph's cache {slot.name!r} has a fixed size, {slot.shape}, so an empty "
                    "one cannot be made; compare it with parity.decode and steps of your own"
                )
            empty = [size or (0 if axis else rows) for axis, size in enumerate(slot.shape)]
            default = (
                np.array([bool(cache)]) if slot.name == _BRANCH else np.zeros(empty, slot.dtype)
            )
            given[slot.name] = cache.get(slot.name, default)
        return self.model(**given)
