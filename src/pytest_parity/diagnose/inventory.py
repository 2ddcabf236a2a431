"""What the two lists of weights show: a layer of another size, or one that runs out of turn.

Copying the matched module's weights would repair either, since that was chosen to fit.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..core.modules import Layer, Weight, ancestors
from .fault import Fault, Guess, Idea

Lengths = tuple[int, ...]


def other_size(fault: Fault) -> Iterator[Idea]:
    """Each side has as many matrices that the other lacks. Fused ones would be fewer."""
    site, program = fault.site, fault.program
    if site is None:
        return
    equals = site.modules.equals
    claimed = set().union(*equals.values())
    ref = _by_lengths(w for w in site.modules.ref.weights if w.name not in claimed)
    cand = _by_lengths(w for w in site.modules.cand.weights if w.name not in equals)
    used = {op.weight for op in program.ops} if program else set()
    for lengths, weights in cand.items():
        inside = (w for w in weights if site.owner in [*ancestors(w.name)][:-1])
        suspect = next((w for w in weights if w.name in used), None) or next(inside, None)
        if suspect is None or math.prod(lengths) in map(math.prod, ref):
            continue
        for other, rights in ref.items():
            alike = len(other) == len(lengths) and {*other} & {*lengths}
            if alike and len(rights) == len(weights) and other not in cand:
                right = rights[weights.index(suspect)]
                message = f"{suspect.name} has the shape {suspect.shape}, and the reference's"
                yield Guess("shape", f"{message} {right.shape}; check the layer's sizes")


def _by_lengths(weights: Iterable[Weight]) -> dict[Lengths, list[Weight]]:
    """The matrices and kernels, by what their shapes are in any layout."""
    groups = defaultdict(list)
    for weight in weights:
        lengths = tuple(sorted(length for length in weight.shape if length > 1))
        if len(lengths) > 1 and not weight.buffer and not weight.tied_to:
            groups[lengths].append(weight)
    return groups


def out_of_turn(fault: Fault) -> Iterator[Idea]:
    """The layer alone holds the weights of another than its match, and is listed as that is."""
    site = fault.site
    matched = site and site.match.ref_module
    if (
        site is None
        or not matched
        or site.match.tap.edge != "out"
        or site.match.origin.tap != site.match.tap
    ):
        return
    equals = site.modules.equals
    names = [weight.name for weight in site.layer.weights if "float" in weight.dtype]
    if not names or any(len(equals.get(name, ())) != 1 for name in names):
        return
    held = set().union(*(equals[name] for name in names))
    sources = [each for each in site.modules.ref.layers if held & {w.name for w in each.weights}]
    shared = any(held & others for name, others in equals.items() if name not in names)
    if shared or len(sources) != 1 or {*site.ref_modules} & {*ancestors(sources[0].path)}:
        return
    ref, cand = site.modules.ref.layers, site.modules.cand.layers
    start = f"it has the weights of the reference's {sources[0].path}"
    # If the weights that would fit here are elsewhere, only an exchange is a fault of weights.
    holder = next((each.path for each in cand if site.modules.holder(each.path) == matched), None)
    more_often = site.calls[site.layer.path] > len(site.trace.calls[sources[0].path]) > 0
    if holder and site.calls[holder] and more_often:
        yield Guess("extra-op", f"{start}, but is called more often; is a step repeated?")
    moved = holder and site.matched.get(holder) != sources[0].path
    fits = _sizes(site.modules.ref.by_path[matched]) == _sizes(site.layer)
    if fits and (moved or _places(sources[0], ref) & _places(site.layer, cand)):
        remedy = "a layer is left out, or they run in another order"
        yield Guess("missing-op", f"{start}, but runs in place of {matched}; {remedy}")


def _places(layer: Layer, layers: list[Layer]) -> set[int]:
    """Its index among the layers of its size, from the start and from the end."""
    alike = [each.path for each in layers if _sizes(each) == _sizes(layer)]
    return {alike.index(layer.path), alike.index(layer.path) - len(alike)}


def _sizes(layer: Layer) -> set[int]:
    return {weight.size for weight in layer.weights if "float" in weight.dtype}
