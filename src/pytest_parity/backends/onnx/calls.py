"""How ONNX graphs are called: with the inputs that they declare, and an empty cache."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from ...core import deployed
from ..conventions import Convention, Interface, implied
from ..hf_folders import PROCESSOR_FILES, HfFolder
from ..reading_code import digest_of
from ..shipments import Code, Shipment
from ..spread_text import SpreadText
from ..tokenizers import FILES
from .branches import branching
from .decoder import Decoder
from .export import ENCODED
from .graph import OnnxGraph
from .spread import spread_text

# A stored value of up to so many elements may be part of the code, as an axis or an epsilon is.
_CONSTANT = 16


class Onnx(Convention):
    """What lies beside a model's graphs, and what their nodes are."""

    @property
    def graphs(self) -> list[OnnxGraph]:
        raise NotImplementedError

    @property
    def decoder(self) -> Decoder:
        raise NotImplementedError

    def folder(self) -> HfFolder | None:
        """An exporter leaves its files beside the graph, or above a subfolder named `onnx`."""
        here = os.path.dirname(os.path.abspath(self.graphs[0].path))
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
        config = folder.table("config.json") if folder else {}
        has_a_folder = "model_type" in config
        if folder and (has_a_folder or folder.file("generation_config.json")):
            settings["generation"] = folder.generation()
        if "id2label" in config or deployed.has_labels(str(config.get("architectures"))):
            settings["labels"] = deployed.labels(config)
        decoder = self.decoder
        branches = [name for graph in self.graphs for name in branching(graph, decoder.switch)]
        return shipment._replace(
            deployed=settings,
            branches=tuple(dict.fromkeys(branches)),
            unfed_cache=decoder.unfed,
            is_export=True,
            has_a_folder=has_a_folder,
            label_numbers=deployed.label_numbers(config),
            step_graph=_step_graph(decoder),
            unknown_graphs=(*self.model.other_graphs.unknown, *_never_stepped(decoder)),
            half=_half_named_in(self.graphs[0].path),
        )

    def code(self) -> Code:
        steps, constants = [], []
        for graph in self.graphs:
            steps += [*graph.nodes, *graph.proto.functions, *graph.proto.opset_import]
            small = [name for name in graph.stored if graph.size(name) <= _CONSTANT]
            constants += [(name, graph.value(name).tobytes()) for name in small]
        return Code(digest_of(step.SerializeToString() for step in steps), digest_of(constants))

    def spread_text(self) -> SpreadText | None:
        """A graph only for later steps takes one token at a time, and no stretch of them."""
        decoder = self.decoder
        has_an_encoder = any(slot.role == "target" for slot in self.interface().slots)
        if decoder.step is not decoder.prompt or has_an_encoder:
            return None
        run = partial(decoder.run, decoder.step)
        return spread_text(decoder.slots(decoder.step), decoder.cache.after_step, run)

    def other_ways(self) -> dict[str, Any]:
        return {files: load() for files, load in self.model.other_graphs.ways.items()}


def _step_graph(decoder: Decoder) -> str:
    is_apart = decoder.step is not decoder.prompt or decoder.step.switch
    return os.path.basename(decoder.step.graph.path) if is_apart else ""


def _never_stepped(decoder: Decoder) -> list[str]:
    """With no cache to hand on, every step is given to the prompt's graph."""
    step_graph = _step_graph(decoder)
    return [step_graph] if step_graph and not decoder.cache.after_prompt else []


def _half_named_in(path: str) -> str:
    name = os.path.basename(path).lower()
    halves = [half for half in ("encoder", "decoder") if half in name]
    return halves[0] if len(halves) == 1 else ""


class OneGraph(Onnx):
    @property
    def graphs(self) -> list[OnnxGraph]:
        return [self.model.graph]

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.model, self.model, self.model.cache, self.model.switch)

    def interface(self) -> Interface:
        decodes = bool(self.model.cache.after_prompt)
        return Interface("onnx", self.decoder.slots(self.model), decodes=decodes, rigid=True)

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        return self.decoder.outputs(inputs)

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        return self.decoder.next_logits(inputs, name, state)


class SeveralGraphs(Onnx):
    @property
    def graphs(self) -> list[OnnxGraph]:
        return [part.graph for part in self.model.parts]

    @property
    def decoder(self) -> Decoder:
        decoder: Decoder = self.model.decoder
        return decoder

    def interface(self) -> Interface:
        decodes = bool(self.decoder.cache.after_prompt)
        return Interface("onnx", self.model.slots, decodes=decodes, rigid=True, spare=(ENCODED,))

    def outputs(self, inputs: dict[str, Any], wanted: set[str] | None) -> dict[str, Any]:
        main_first = dict(sorted(inputs.items(), key=lambda item: item[0] not in self._required))
        return dict(self.model(**implied(self.model.slots, main_first)))

    @property
    def _required(self) -> list[str]:
        return [slot.name for slot in self.model.slots if slot.required]

    def step(self, inputs: dict[str, Any], name: str, state: dict[str, Any]) -> Any:
        return self.model.next_logits(inputs, state)
