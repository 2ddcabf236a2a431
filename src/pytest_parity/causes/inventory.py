"""What the two lists of weights show: a layer of another size, or one that runs out of turn.

Copying a partner's weights would repair either, since the partner was chosen to fit.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..frameworks.protocol import Layer, Weight
from ..tracing.partners import ancestors
from .evidence import Evidence, Explanation

Lengths = tuple[int, ...]


def other_size(evidence: Evidence) -> Iterator[Explanation]:
    """Each side has as many matrices that the other lacks. Fused ones would be fewer."""
    site, program = evidence.site, evidence.program
    if site is None:
        return
    twins = site.search.setting.partnering.twins
    claimed = set().union(*twins.values())
    ours = _by_lengths(w for w in site.search.ours.weights if w.name not in claimed)
    theirs = _by_lengths(w for w in site.search.theirs.weights if w.name not in twins)
    used = {op.weight for op in program.ops} if program else set()
    for lengths, weights in theirs.items():
        inside = (w for w in weights if site.fault.owner in [*ancestors(w.name)][:-1])
        suspect = next((w for w in weights if w.name in used), None) or next(inside, None)
        if suspect is None or math.prod(lengths) in map(math.prod, ours):
            continue
        for other, rights in ours.items():
            alike = len(other) == len(lengths) and {*other} & {*lengths}
            if alike and len(rights) == len(weights) and other not in theirs:
                right = rights[weights.index(suspect)]
                message = f"{suspect.name} has the shape {suspect.shape}, and the reference's"
                yield Explanation("shape", f"{message} {right.shape}; check the layer's sizes")


def _by_lengths(weights: Iterable[Weight]) -> dict[Lengths, list[Weight]]:
    """The matrices and kernels, by what their shapes are in any layout."""
    groups = defaultdict(list)
    for weight in weights:
        lengths = tuple(sorted(length for length in weight.shape if length > 1))
        if len(lengths) > 1 and not weight.buffer and not weight.tied_to:
            groups[lengths].append(weight)
    return groups


def out_of_turn(evidence: Evidence) -> Iterator[Explanation]:
    """The layer alone holds the weights of another than its partner, and is listed as that is."""
    site = evidence.site
    partner = site and site.fault.pair.partner
    if site is None or not partner or site.fault.pair.birth.sighting[2] != "out":
        return
    search, twins = site.search, site.search.setting.partnering.twins
    names = [weight.name for weight in site.layer.weights if "float" in weight.dtype]
    if not names or any(len(twins.get(name, ())) != 1 for name in names):
        return
    held = set().union(*(twins[name] for name in names))
    sources = [each for each in search.ours.layers if held & {w.name for w in each.weights}]
    shared = any(held & others for name, others in twins.items() if name not in names)
    if shared or len(sources) != 1 or {*site.hosts} & {*ancestors(sources[0].path)}:
        return
    ours, theirs = search.ours.layers, search.theirs.layers
    fits = _sizes(search.setting.ref_layers[partner]) == _sizes(site.layer)
    if fits and _places(sources[0], ours) & _places(site.layer, theirs):
        yield Explanation(
            "missing-op",
            f"it has the weights of the reference's {sources[0].path}, but runs in place of "
            f"{partner}; a layer is left out, or they run in another order",
        )


def _places(layer: Layer, layers: list[Layer]) -> set[int]:
    """Its index among the layers of its size, from the start and from the end."""
    alike = [each.path for each in layers if _sizes(each) == _sizes(layer)]
    return {alike.index(layer.path), alike.index(layer.path) - len(alike)}


def _sizes(layer: Layer) -> set[int]:
    return {math.prod(weight.shape) for weight in layer.weights if "float" in weight.dtype}
