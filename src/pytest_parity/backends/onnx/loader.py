"""Loads an `onnx:` spec: one file, or the graphs of a folder or of a name on the hub."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any, Union

from ... import backends
from ...formats.hub_files import cached_folder, hub_file, hub_paths
from ...phrases import listed
from ..loaders import check_options, require_file
from . import providers
from .export import OnnxExport
from .folders import ENCODER, MERGED, PROMPT, STEP, WHOLE, Layout, graphs_on_disk, layout_of
from .graph import OnnxGraph
from .merged import branch, switch_of
from .model import OnnxModel, OtherGraphs
from .sameness import is_branch

Loaded = Union[OnnxModel, OnnxExport]
# Configs, vocabularies and templates.
_COMPANIONS = (".json", ".txt", ".model", ".spm", ".jinja")


def load(target: str, options: dict[str, Any], warnings: list[str]) -> Loaded:
    spec = f"onnx:{target}"
    is_one_file = _is_one_file(target)
    check_options(spec, options, ["providers"] if is_one_file else ["providers", "variant"])
    if is_one_file:
        require_file(spec, target)
    backends.require("onnx", "onnx")
    backends.require("onnxruntime", "onnx")

    asked = providers.parse(spec, options.get("providers", providers.CPU))
    if is_one_file:
        model: Loaded = OnnxModel(target, asked)
    else:
        layout, files = _fetched(spec, target, str(options.get("variant") or ""))
        model = _Graphs(files, asked).model(layout.unknown)
        if layout.variants:
            warnings.append(
                f"{spec} runs {listed(list(layout.parts.values()))}, and not "
                f"{listed(layout.variants, 2)}; the option variant= takes such an ending"
            )
    warnings += model.warnings
    return model


def _is_one_file(target: str) -> bool:
    if os.path.exists(target):
        return not os.path.isdir(target)
    return os.path.isabs(target) or target.lower().endswith(".onnx")


def _fetched(spec: str, target: str, variant: str) -> tuple[Layout, dict[str, str]]:
    """With the file of each part. From the hub come only those, their data and the small files."""
    paths = None if os.path.isdir(target) else hub_paths(target)
    if paths is None:
        root = Path(target) if os.path.isdir(target) else cached_folder(target)
        layout = layout_of(spec, graphs_on_disk(root), variant)
        return layout, {part: str(root / path) for part, path in layout.parts.items()}
    layout = layout_of(spec, paths, variant)
    # A graph's data is named after it, as in model.onnx_data.
    graphs = tuple(layout.parts.values())
    needed = [path for path in paths if path.endswith(_COMPANIONS) or path.startswith(graphs)]
    files = {path: str(hub_file(target, path)) for path in needed}
    return layout, {part: files[path] for part, path in layout.parts.items()}


class _Graphs:
    """The files of one folder, by the part of the model that each is."""

    def __init__(self, files: dict[str, str], asked: list[Any]) -> None:
        self._files, self._providers = files, asked

    def model(self, unknown: list[str]) -> Loaded:
        """With the merged decoder if there is one, which optimum's runtime prefers too."""
        files = self._files
        if list(files) == [WHOLE]:
            whole = self._whole()
            whole.other_graphs = OtherGraphs({}, tuple(unknown))
            return whole
        encoder = self._part(ENCODER) if ENCODER in files else None
        export = self._merged(encoder) if MERGED in files else self._apart(encoder)
        ways: dict[str, Any] = {}
        apart = [os.path.basename(files[part]) for part in (PROMPT, STEP) if part in files]
        if MERGED in files and apart:
            ways[" and ".join(apart)] = partial(self._unless_merged_alike, export)
        if WHOLE in files:
            ways[os.path.basename(files[WHOLE])] = self._whole
        export.other_graphs = OtherGraphs(ways, tuple(unknown))
        return export

    def _whole(self) -> OnnxModel:
        return OnnxModel(self._files[WHOLE], self._providers)

    def _part(self, part: str) -> OnnxModel:
        return OnnxModel(self._files[part], self._providers, label=self._label(part))

    def _label(self, part: str) -> str:
        return Path(self._files[part]).stem

    def _apart(self, encoder: OnnxModel | None) -> OnnxExport:
        prompt = self._part(PROMPT)
        step = self._part(STEP) if STEP in self._files else prompt
        return OnnxExport(encoder, prompt, step, switch="")

    def _merged(self, encoder: OnnxModel | None) -> OnnxExport:
        """Each branch runs as the file itself does, and shows its own nodes to a check."""
        graph, label = OnnxGraph(self._files[MERGED]), self._label(MERGED)
        switch = switch_of(graph)
        if not switch:  # some converters give that name to one graph that takes an empty cache
            decoder = OnnxModel(graph, self._providers, label)
            return OnnxExport(encoder, decoder, decoder, switch)
        prompt = OnnxModel(branch(graph, switch, False), self._providers, f"{label}/no_past")
        step = OnnxModel(branch(graph, switch, True), self._providers, f"{label}/with_past")
        return OnnxExport(encoder, prompt, step, switch)

    def _unless_merged_alike(self, merged: OnnxExport) -> OnnxExport | None:
        """With the decoders that lie apart. None if they are the merged one's branches."""
        branches = merged.decoder.prompt, merged.decoder.step
        prompt = self._part(PROMPT) if PROMPT in self._files else branches[0]
        step = self._part(STEP) if STEP in self._files else branches[1]
        if all(is_branch(own.graph, other.graph) for own, other in zip((prompt, step), branches)):
            return None
        return OnnxExport(merged.encoder, prompt, step, merged.decoder.switch)
