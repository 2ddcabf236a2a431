"""The finding for where the values of two whole runs part, which rests on no pair of layers."""

from __future__ import annotations

from dataclasses import replace

from ...agreement.editing import Edited
from ...agreement.evidence import Evidence
from ...agreement.lengths import OtherLength
from ...agreement.lookup import Lookup, Parting
from ...agreement.runs import Sketch
from ...core.modules import ancestors, epsilon_of, is_matrix, size_of
from ...core.thresholds import OTHER_EPSILON, REPRODUCED
from ...diagnose.calls import GIVEN
from ...diagnose.citing.lines import lines_of
from ...diagnose.diff import only_hands_on
from ...diagnose.epsilon import differing
from ...diagnose.fault import only_layer
from ...diagnose.signs import steps_in_words
from ...diagnose.site import other_settings
from ...diagnose.words import at_frame
from ...results import Finding
from ...weights.layers.module_map import ModuleMap
from .sources import place_for, source_of

IN_ANOTHER_ORDER = (
    "so one term of that sum is another tensor, or its order or its sign went wrong earlier"
)


def at_the_parting(evidence: Evidence, parting: Parting, modules: ModuleMap) -> Finding:
    ref_parting = evidence.ref_parting
    if evidence.is_ref_opaque:
        place = _whole_block(evidence, parting)
    else:
        place = _around_a_missing_step(evidence, parting) or _place(evidence.cand, parting)
    finding = Finding(
        _place(evidence.ref, ref_parting) if ref_parting else None,
        place,
        source=source_of(place, modules.cand),
        details=(_how_far(evidence.cand, parting), *_what_next(evidence, parting)),
        lines=lines_of(modules, evidence.suspects, (), "unknown"),
    )
    return _with_other_settings(finding, modules)


def with_its_repair(
    finding: Finding, edited: Edited, evidence: Evidence, modules: ModuleMap
) -> Finding:
    """At the layer whose calls were changed, if that is one."""
    repair = edited.explanation
    layer = only_layer(op for op in repair.ops if op.function)
    place = place_for(layer, modules.cand) if layer else finding.candidate or ""
    return replace(
        finding,
        candidate=place,
        source=source_of(place, modules.cand),
        cause=repair.cause,
        message=repair.message,
        confirmed=True,
        details=(),
        lines=lines_of(modules, evidence.suspects, edited.calls, repair.cause),
    )


def _with_other_settings(finding: Finding, modules: ModuleMap) -> Finding:
    """What the two layers in which the values part each state about themselves."""
    if not (finding.reference and finding.candidate):
        return finding
    ref, cand = modules.ref.by_path[finding.reference], modules.cand.by_path[finding.candidate]
    ref_epsilon, cand_epsilon = epsilon_of(ref), epsilon_of(cand)
    if ref_epsilon and cand_epsilon and abs(cand_epsilon / ref_epsilon - 1) > OTHER_EPSILON:
        return replace(finding, cause="norm-epsilon", message=differing(cand_epsilon, ref_epsilon))
    return replace(finding, details=(*finding.details, *other_settings(ref, cand)))


def at_another_length(evidence: Evidence, length: OtherLength, modules: ModuleMap) -> Finding:
    ref, cand = evidence.ref.sketch.steps[length.ref], evidence.cand.sketch.steps[length.cand]
    message = (
        f"its {cand.name}{at_frame(cand.stack)} gives the shape {cand.shape}, and the reference's "
        f"{ref.shape}; the values agree until later layers feel that edge"
    )
    settings = other_settings(modules.ref.by_path[ref.layer], modules.cand.by_path[cand.layer])
    source = source_of(cand.layer, modules.cand)
    return Finding(
        ref.layer, cand.layer, "shape", message=message, details=tuple(settings), source=source
    )


def _place(side: Lookup, parting: Parting) -> str:
    """The model's own code is no place to look, so then it is the next layer to run."""
    layers = (side.sketch.steps[index].layer for index in parting.wrong)
    return place_for(next(filter(None, layers), ""), side.sketch.model)


def _around_a_missing_step(evidence: Evidence, parting: Parting) -> str | None:
    """The block that should take a step which only the reference takes between two layers.

    Both layers are right, so neither is the place. The reference shows whose block the step is in.
    """
    ref, cand, ref_parting = evidence.ref.sketch, evidence.cand.sketch, evidence.ref_parting
    if not (ref_parting and ref_parting.agreed and parting.agreed):
        return None
    missing = _between_layers(ref, ref_parting)
    if not missing or _between_layers(cand, parting) or parting.landmark not in cand.landmarks:
        return None
    ref_before, ref_after = _layers_around(ref, ref_parting)
    before, after = _layers_around(cand, parting)
    its_layer = ref.steps[missing[0]].layer
    if _holds_both(its_layer, ref_before, ref_after):  # as a block holds those around a residual
        ran = {tap.module for tap in cand.by_tap}
        holders = (path for path in ancestors(before) if _holds_both(path, before, after))
        if (block := next(holders, "")) in ran - {""}:
            return block
    goes_with_the_next = _shared_depth(its_layer, ref_after) > _shared_depth(its_layer, ref_before)
    blocks = {parent for path in cand.model.by_path for parent in list(ancestors(path))[1:]}
    around = ancestors(after if goes_with_the_next else before)
    return next((path for path in around if path in blocks and path in cand.model.by_path), None)


def _between_layers(sketch: Sketch, parting: Parting) -> list[int]:
    """The steps that differ, but for those of the next layer with weights."""
    next_layer = sketch.steps[parting.landmark].layer
    return [index for index in parting.wrong if sketch.steps[index].layer != next_layer]


def _layers_around(sketch: Sketch, parting: Parting) -> tuple[str, str]:
    """The last whose result agrees, and the next with weights."""
    last = sketch.source_of(max(parting.agreed))
    return sketch.steps[last].layer, sketch.steps[parting.landmark].layer


def _holds_both(block: str, one: str, other: str) -> bool:
    return all(block != layer and block in ancestors(layer) for layer in (one, other))


def _shared_depth(one: str, other: str) -> int:
    return len(set(ancestors(one)).intersection(ancestors(other)))


def _whole_block(evidence: Evidence, parting: Parting) -> str:
    """The least that holds as many matrices, from the landmark on, as the reference's one step."""
    sketch = evidence.cand.sketch
    matrices = {weight.name: weight for weight in sketch.model.weights if is_matrix(weight)}
    applied: set[str] = set()
    layers = []
    for index in sorted(index for index in sketch.landmarks if index >= parting.landmark):
        applied.update(name for name in sketch.weights_of(index) if name in matrices)
        layers.append(sketch.steps[index].layer)
        if size_of(matrices[name] for name in applied) >= size_of(evidence.ref_matrices):
            break
    around = ancestors(layers[0] if layers else "")
    known = (path for path in around if path in sketch.model.by_path)
    return next(path for path in known if all(path in ancestors(layer) for layer in layers))


def _how_far(side: Lookup, parting: Parting) -> str:
    if not parting.agreed:
        return "nothing is computed before it, so check that both sides were given the same inputs"
    # Later ones lie on other branches, such as a gate.
    earlier = [index for index in parting.agreed if index < parting.wrong[0]]
    last = max(earlier or parting.agreed)
    step = side.sketch.steps[side.sketch.source_of(last)]
    if step.name == GIVEN and not step.inputs:
        return "the two sides have the same values in their inputs"
    where = f" in {step.layer}" if step.layer else ""
    values = "the values" if side.share(last) >= REPRODUCED else "most values"
    return f"{values} agree, in some order, up to {step.name}{where}{at_frame(step.stack)}"


def _what_next(evidence: Evidence, parting: Parting) -> list[str]:
    ref, cand, ref_parting = evidence.ref.sketch, evidence.cand.sketch, evidence.ref_parting
    of_cand = _in_words(cand, parting.wrong)
    if ref_parting is None:
        return [f"next, the candidate has {of_cand}"]
    of_ref = _in_words(ref, ref_parting.wrong)
    if of_ref == of_cand:  # so the difference may be in a step that only moves values
        of_ref = _in_words(ref, _with_moves(ref, ref_parting))
        of_cand = _in_words(cand, _with_moves(cand, parting))
    details = [f"next, the reference has {of_ref}", f"next, the candidate has {of_cand}"]
    return [*details, IN_ANOTHER_ORDER] if _only_adds_otherwise(evidence, parting) else details


def _only_adds_otherwise(evidence: Evidence, parting: Parting) -> bool:
    """Whether each side first goes wrong in a sum of terms whose values both sides have."""
    ref, cand, ref_parting = evidence.ref.sketch, evidence.cand.sketch, evidence.ref_parting
    return bool(ref_parting and ref.mixes(ref_parting.wrong[0]) and cand.mixes(parting.wrong[0]))


def _with_moves(sketch: Sketch, parting: Parting) -> list[int]:
    on_the_data = (index for index in parting.passed if index in sketch.data)
    return sorted({*on_the_data, *parting.wrong})


def _in_words(sketch: Sketch, indices: list[int]) -> str:
    steps = [sketch.steps[index] for index in indices]
    return steps_in_words([step for step in steps if not only_hands_on(step)] or steps)
