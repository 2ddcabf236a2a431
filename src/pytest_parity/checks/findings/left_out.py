"""A layer with weights that only the reference applies where the values part."""

from __future__ import annotations

import itertools
from dataclasses import replace

from ...agreement.evidence import Evidence
from ...agreement.runs import Sketch
from ...core.modules import Inventory, ancestors
from ...results import Finding
from ...weights.layers.module_map import ModuleMap
from .sources import place_for, source_of

# A norm that is written out applies its gain and its bias, and then comes the next layer.
MAX_LANDMARKS = 3


def as_a_layer_left_out(finding: Finding, evidence: Evidence, modules: ModuleMap) -> Finding | None:
    """None unless the candidate goes straight on to weights that the reference applies later."""
    ref, cand = evidence.ref.sketch, evidence.cand.sketch
    if evidence.ref_parting is None or evidence.parting is None:
        return None
    landmark = evidence.ref_parting.landmark
    skipped, layer = set(ref.weights_of(landmark)), ref.steps[landmark].layer
    applied = cand.weights_of(evidence.parting.landmark)
    originals = set(itertools.chain(*(modules.equals.get(name, ()) for name in applied)))
    if not skipped or originals & skipped or not originals & _applied_after(ref, landmark):
        return None
    copies = [name for name, sources in modules.equals.items() if skipped.intersection(sources)]
    if not cand.read.isdisjoint(copies):
        return None  # it has the layer, at another point
    kind = modules.ref.by_path[layer].type
    message = f"the candidate leaves out the reference's {layer}, a {kind}"
    place = _where_it_belongs(copies, cand, modules.cand) or finding.candidate or ""
    source = source_of(place, modules.cand)
    return replace(finding, candidate=place, source=source, cause="missing-op", message=message)


def _applied_after(sketch: Sketch, landmark: int) -> set[str]:
    """The weights that the next steps of other layers apply to its result."""
    layer = sketch.steps[landmark].layer
    later = sorted(sketch.landmarks & sketch.descendants([landmark]))[1:][:MAX_LANDMARKS]
    of_other_layers = (index for index in later if sketch.steps[index].layer != layer)
    return set(itertools.chain(*map(sketch.weights_of, of_other_layers)))


def _where_it_belongs(copies: list[str], sketch: Sketch, model: Inventory) -> str | None:
    """The candidate's layer with those weights or, if that never ran, the block that holds it."""
    holders = {layer.path for layer in model.layers for w in layer.weights if w.name in copies}
    if len(holders) != 1:
        return None
    ran = {tap.module for tap in sketch.by_tap}
    return next((place_for(path, model) for path in ancestors(holders.pop()) if path in ran), None)
