"""A weight that was never loaded, where the reference keeps its own in no partner of the layer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from ..frameworks.programs import Op
from ..frameworks.protocol import Weight
from ..numerics.tensors import Array
from .counterparts import equal, layouts, weights_of
from .evidence import Evidence, Explanation
from .site import NEARBY, Site
from .weights import MAX_COMBINATIONS, account_for, never_loaded

# For each weight, the nearest of the reference's that are tried in its place.
MAX_SOURCES = 3
# More doubtful weights than this in one stretch are no single mistake.
MAX_DOUBTFUL = 4


def nearby_weights(evidence: Evidence) -> Iterator[Explanation]:
    """A bare parameter in the port may be a layer of its own in the reference, or the reverse."""
    site, program = evidence.site, evidence.program
    if site is None or program is None:
        return
    twins, spare = site.search.setting.partnering.twins, _spare(site, _recent_layers(site))
    options: dict[Op, list[Array | None]] = {}
    for op in weights_of(evidence):
        size = math.prod(op.shape or ())
        fitting = [weight for weight in spare if math.prod(weight.shape) == size][:MAX_SOURCES]
        if not fitting:
            continue
        held = program.value(op)
        if never_loaded(op.weight, held) or not (op.weight in twins or program.costly):
            sources = (source for source in map(site.read, fitting) if source is not None)
            laid_out = (next(layouts(source, held.shape), None) for source in sources)
            options[op] = [None, *(a for a in laid_out if a is not None and not equal(a, held))]
    combinations = itertools.product(*options.values()) if len(options) <= MAX_DOUBTFUL else ()
    repairs = ({op: a for op, a in zip(options, each) if a is not None} for each in combinations)
    for repair in sorted(filter(None, repairs), key=len)[:MAX_COMBINATIONS]:
        if evidence.repairs(evidence.rerun(repair)):
            causes, messages = zip(
                *(account_for(site, op, right, program.value(op)) for op, right in repair.items())
            )
            weight = next(iter(repair)).weight
            yield Explanation(causes[0], "; ".join(messages), confirmed=True, weight=weight)


def idle_stand_in(evidence: Evidence, layer: str) -> Explanation | None:
    """A step whose weight is still all ones or zeros does nothing, and so seems to be left out."""
    site = evidence.site
    if site is None:
        return None
    spare, program = _spare(site, [layer]), evidence.program
    if not spare or (program and not program.costly and site.read(spare[0]) is not None):
        return None  # with these weights at hand, `nearby_weights` would have confirmed it
    sizes = {math.prod(weight.shape) for weight in spare}
    used = {op.weight for op in weights_of(evidence)} or {w.name for w in site.layer.weights}
    for weight in site.search.theirs.weights:
        # Many a right port has a bias of zeros where the reference has none.
        fits = weight.name in used and weight.role != "bias" and math.prod(weight.shape) in sizes
        if fits and _is_surplus(site, weight):
            held = site.search.candidate.model.read(weight.name).values()
            if message := never_loaded(weight.name, held):
                return Explanation("weight-differs", f"{message} from the reference's {layer}")
    return None


def _is_surplus(site: Site, weight: Weight) -> bool:
    """Whether the candidate has more weights with these values than the reference has."""
    twins = site.search.setting.partnering.twins
    own = twins.get(weight.name)
    return not own or sum(each == own for each in twins.values()) > len(own)


def _recent_layers(site: Site) -> list[str]:
    """The reference's layers whose code ran last before the right value, the nearest first."""
    values = (site.value, *site.before()[:NEARBY])
    paths = (v.origin[0] if v.origin[2] == "out" else v.enclosing for v in values)
    return list(dict.fromkeys(paths))


def _spare(site: Site, paths: list[str]) -> list[Weight]:
    """The weights of these layers whose values the candidate has nowhere."""
    setting = site.search.setting
    claimed = set().union(*setting.partnering.twins.values())
    weights = (weight for path in paths for weight in setting.ref_layers[path].weights)
    return [w for w in weights if "float" in w.dtype and w.name not in claimed]
