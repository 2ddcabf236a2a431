"""What the two lists of weights show: a layer of another size, or one that runs out of turn.

Copying the matched module's weights would repair either, since that was chosen to fit.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..core.modules import Layer, Weight, ancestors
from .fault import Fault, Guess, Idea
from .site import Site

Lengths = tuple[int, ...]  # of a weight's axes, sorted and without those of 1: alike in any layout


# The path of a weight, of its layer, and of the module that holds that layer.
OWN_LAYERS = 3


def other_size(fault: Fault) -> Iterator[Idea]:
    """Each side has as many matrices that the other lacks. Fused ones would be fewer."""
    site = fault.site
    if site is None:
        return
    ref = _by_lengths(w for w in site.modules.ref.weights if w.name not in site.copied_weights)
    cand = _by_lengths(w for w in site.modules.cand.weights if w.name not in site.modules.equals)
    ref_sizes = set(map(math.prod, ref))
    for lengths, weights in cand.items():
        suspect = _at_the_fault(fault, site, weights)
        # Where the reference has one of that size, only its values or its layout may be wrong.
        if suspect is None or math.prod(lengths) in ref_sizes:
            continue
        for rights in _of_another_width(lengths, ref, cand):
            if len(rights) == len(weights):
                right = rights[weights.index(suspect)]
                message = f"{suspect.name} has the shape {suspect.shape}, and the reference's"
                yield Guess("shape", f"{message} {right.shape}; check the layer's sizes")


def _by_lengths(weights: Iterable[Weight]) -> dict[Lengths, list[Weight]]:
    """The matrices and the kernels."""
    groups = defaultdict(list)
    for weight in weights:
        lengths = tuple(sorted(length for length in weight.shape if length > 1))
        if len(lengths) > 1 and not weight.buffer and not weight.tied_to:
            groups[lengths].append(weight)
    return groups


def _at_the_fault(fault: Fault, site: Site, weights: list[Weight]) -> Weight | None:
    """The first that the segment reads, or else the first inside the faulty module."""
    read = {op.weight for op in fault.calls}
    for weight in weights:
        if weight.name in read:
            return weight
    if not site.owner:  # the model itself, which holds them all
        return None
    # A module that has not yet returned may not have come to those of its inner blocks.
    depth = None if site.is_layer_result else OWN_LAYERS
    inside = (w for w in weights if site.owner in itertools.islice(ancestors(w.name), depth))
    return next(inside, None)


def _of_another_width(
    lengths: Lengths, ref: dict[Lengths, list[Weight]], cand: dict[Lengths, list[Weight]]
) -> Iterator[list[Weight]]:
    """The groups that only the reference has, and that share a length with this one."""
    for ref_lengths, weights in ref.items():
        alike = len(ref_lengths) == len(lengths) and not set(ref_lengths).isdisjoint(lengths)
        if alike and ref_lengths not in cand:
            yield weights


def out_of_turn(fault: Fault) -> Iterator[Idea]:
    """The layer has right weights, but those of another layer than the one whose work it does."""
    site = fault.site
    if site is None or not site.match.ref_module:
        return
    is_own_result = site.match.tap.edge == "out" and site.match.origin.tap == site.match.tap
    source = _source_of_its_weights(site) if is_own_result else None
    if source is None or set(site.ref_modules) & set(ancestors(source.path)):
        return
    matched = site.modules.ref.by_path[site.match.ref_module]
    holder = _holder_of_weights(site, matched)
    start = f"it has the weights of the reference's {source.path}"
    if _is_repeated(site, source, holder):
        yield Guess("extra-op", f"{start}, but is called more often; is a step repeated?")
    if _sizes(matched) == _sizes(site.layer) and _is_meant_as(site, source, holder):
        remedy = "a layer is left out, or they run in another order"
        yield Guess("missing-op", f"{start}, but runs in place of {matched.path}; {remedy}")


def _source_of_its_weights(site: Site) -> Layer | None:
    """The one layer of the reference whose weights the faulty layer has, and no other has."""
    equals = site.modules.equals
    names = [weight.name for weight in site.layer.weights if "float" in weight.dtype]
    if any(len(equals.get(name, ())) != 1 for name in names):
        return None
    held = set[str]().union(*(equals[name] for name in names))
    if any(held & sources for name, sources in equals.items() if name not in names):
        return None
    layers = [layer for layer in site.modules.ref.layers if held & _names(layer)]
    return layers[0] if len(layers) == 1 else None


def _holder_of_weights(site: Site, ref: Layer) -> str | None:
    """The candidate's layer that has the weights of this one."""
    paths = (layer.path for layer in site.modules.cand.layers)
    return next((path for path in paths if site.modules.holder(path) == ref.path), None)


def _is_repeated(site: Site, source: Layer, holder: str | None) -> bool:
    """A norm that runs twice is matched with the next one, which also runs, and is sound."""
    if not holder or not site.calls[holder]:
        return False
    return site.calls[site.layer.path] > len(site.trace.calls[source.path]) > 0


def _is_meant_as(site: Site, source: Layer, holder: str | None) -> bool:
    """Whether the faulty layer is the port of `source`, and was not just given its weights."""
    # If the weights that would fit here are elsewhere, only an exchange is a fault of weights.
    if holder and site.matched.get(holder) != source.path:
        return True
    ref_places = _places(source, site.modules.ref.layers)
    return bool(ref_places & _places(site.layer, site.modules.cand.layers))


def _places(layer: Layer, layers: Iterable[Layer]) -> set[int]:
    """Its index among the layers of its size, from the start and from the end."""
    alike = [sibling.path for sibling in layers if _sizes(sibling) == _sizes(layer)]
    index = alike.index(layer.path)
    return {index, index - len(alike)}


def _names(layer: Layer) -> set[str]:
    return {weight.name for weight in layer.weights}


def _sizes(layer: Layer) -> set[int]:
    return {weight.size for weight in layer.weights if "float" in weight.dtype}
