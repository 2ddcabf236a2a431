"""A weight that was never loaded, where the reference keeps its own outside the matched module."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from ..backends.programs import Op
from ..core.modules import Weight
from ..core.tensors import Array
from .counterparts import equal, layouts, weights_of
from .fault import Fault, Guess, Idea, Repair
from .site import NEARBY, Site
from .weights import MAX_COMBINATIONS, account_for, never_loaded

# For each weight, the nearest of the reference's that are tried in its place.
MAX_SOURCES = 3
# More suspect weights than this in one segment are no single mistake.
MAX_SUSPECTS = 4


def nearby_weights(fault: Fault) -> Iterator[Idea]:
    """A bare parameter in the port may be a layer of its own in the reference, or the reverse."""
    site, program = fault.site, fault.program
    if site is None or program is None:
        return
    equals, unmatched = site.modules.equals, _unmatched(site, _recent_layers(site))
    options: dict[Op, list[Array | None]] = {}
    for op in weights_of(fault):
        size = math.prod(op.shape or ())
        fitting = [weight for weight in unmatched if weight.size == size][:MAX_SOURCES]
        if not fitting:
            continue
        held = program.value(op)
        if never_loaded(op.weight, held) or not (op.weight in equals or program.costly):
            sources = (source for source in map(site.read, fitting) if source is not None)
            laid_out = (next(layouts(source, held.shape), None) for source in sources)
            options[op] = [None, *(a for a in laid_out if a is not None and not equal(a, held))]
    combinations = itertools.product(*options.values()) if len(options) <= MAX_SUSPECTS else ()
    repairs = ({op: a for op, a in zip(options, each) if a is not None} for each in combinations)
    for repair in sorted(filter(None, repairs), key=len)[:MAX_COMBINATIONS]:
        if fault.repairs(trial := fault.rerun(repair)):
            causes, messages = zip(
                *(account_for(site, op, right, program.value(op)) for op, right in repair.items())
            )
            weight = next(iter(repair)).weight
            yield Repair(trial, causes[0], "; ".join(messages), weight)


def unloaded_stand_in(fault: Fault, layer: str) -> Guess | None:
    """A step whose weight is still all ones or zeros does nothing, and so seems to be left out."""
    site = fault.site
    if site is None:
        return None
    unmatched, program = _unmatched(site, [layer]), fault.program
    if not unmatched or (program and not program.costly and site.read(unmatched[0]) is not None):
        return None  # with these weights at hand, `nearby_weights` would have confirmed it
    sizes = {weight.size for weight in unmatched}
    used = {op.weight for op in weights_of(fault)} or {w.name for w in site.layer.weights}
    for weight in site.modules.cand.weights:
        # Many a right port has a bias of zeros where the reference has none.
        fits = weight.name in used and weight.role != "bias" and weight.size in sizes
        if fits and _is_surplus(site, weight):
            held = site.read_own(weight)
            if message := never_loaded(weight.name, held):
                return Guess("weight-differs", f"{message} from the reference's {layer}")
    return None


def _is_surplus(site: Site, weight: Weight) -> bool:
    """Whether the candidate has more weights with these values than the reference has."""
    equals = site.modules.equals
    own = equals.get(weight.name)
    return not own or sum(each == own for each in equals.values()) > len(own)


def _recent_layers(site: Site) -> list[str]:
    """The reference's layers whose code ran last before the right value, the nearest first."""
    values = (site.activation, *site.before()[:NEARBY])
    paths = (v.tap.module if v.tap.edge == "out" else v.enclosing for v in values)
    return list(dict.fromkeys(paths))


def _unmatched(site: Site, paths: list[str]) -> list[Weight]:
    """The weights of these layers whose values the candidate has nowhere."""
    claimed = set().union(*site.modules.equals.values())
    weights = (weight for path in paths for weight in site.modules.ref.by_path[path].weights)
    return [w for w in weights if "float" in w.dtype and w.name not in claimed]
