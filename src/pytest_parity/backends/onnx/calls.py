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
from ..spread_text import SpreadText
from ..tokenizers import FILES
from .branches import branching
from .spread import spread_text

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
        shape = tuple(axis.dim_value or None for axis in declared.shape.dim)
        dtype = graph.numpy_type(declared.elem_type).name if declared.elem_type else "object"
        role = role_of(name, dtype, shape)
        optional = role in IMPLIED or name == _BRANCH or bool(_PAST.match(name))
        return Slot(name, role, shape, dtype, required=not optional, size=self._table_size(name))

    def _table_size(self, name: str) -> int:
        """The rows of the first table that this input is looked up in. 0 if there is none."""
        graph = self.model.graph
        for index in graph.users[name]:
            node = graph.nodes[index]
            if node.op_type == "Gather" and node.input[0] in graph.stored:
                return int(graph.shape(node.input[0])[0])
        return 0

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        outputs = self._run(inputs, cache={}, seen=0)
        return {name: value for name, value in outputs.items() if not _PRESENT.match(name)}

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        seen, tokens = state.get("seen", 0), inputs[name]
        outputs = self._run({**inputs, name: tokens[:, seen:]}, state.get("cache", {}), seen)
        filled_by = self._cache()
        if filled_by and all(filled_by.values()):
            cache = {past: outputs[present] for past, present in filled_by.items()}
            state.update(seen=tokens.shape[1], cache=cache)
        return outputs.get("logits", outputs[0])[:, -1]

    def spread_text(self) -> SpreadText | None:
        return spread_text(self.interface().slots, self._cache(), self._run)

    def _cache(self) -> dict[str, str]:
        """Each input of the cache, with the output that fills it, or an empty name."""
        outputs = filter(_PRESENT.match, self.model.output_names)
        by_ending = {_PRESENT.sub("", name): name for name in outputs}
        inputs = filter(_PAST.match, self.model.input_names)
        return {name: by_ending.get(_PAST.sub("", name), "") for name in inputs}

    def folder(self) -> HfFolder | None:
        """An exporter leaves its files beside the graph, or above a subfolder named `onnx`."""
        here = os.path.dirname(os.path.abspath(self.model.graph.path))
        paths = [here]
        if os.path.basename(here) == "onnx":
            paths.append(os.path.dirname(here))
        for folder in map(HfFolder, paths):
            if any(map(folder.file, (*FILES, *PROCESSOR_FILES, "config.json"))):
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
        return Code(digest_of(step.SerializeToString() for step in steps), digest_of(constants))

    def _run(self, inputs: dict[str, Any], cache: dict[str, Any], seen: int) -> Any:
        """`seen` tokens come before these, and are in the `cache`."""
        slots = self.interface().slots
        given = implied(slots, inputs, seen)
        rows = len(next(iter(inputs.values())))
        for slot in slots:
            if slot.name in given:
                continue
            if slot.name == _BRANCH:
                given[slot.name] = np.array([bool(cache)])
            else:
                given[slot.name] = cache.get(slot.name, _empty_cache(slot, rows))
        return self.model(**given)


def _empty_cache(slot: Slot, rows: int) -> Any:
    """A free first axis is the batch's. Any other free axis counts tokens, of which it has none."""
    if all(slot.shape[1:]):
        raise UsageError(
            f"the graph's cache {slot.name!r} has a fixed size, {slot.shape}, so an empty "
            "one cannot be made; compare it with parity.decode and steps of your own"
        )
    batch, *others = slot.shape
    return np.zeros([batch or rows, *(size or 0 for size in others)], slot.dtype)
