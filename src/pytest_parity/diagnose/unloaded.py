"""A weight that was never loaded, where the reference keeps its own outside the matched module."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ..backends.programs import Op, Program
from ..core.modules import Weight
from ..core.tensors import Array
from .accounts import account_for, never_loaded
from .calls import size_of
from .counterparts import equal, layouts, weights_of
from .fault import Fault, Guess, Idea, Repair
from .site import NEARBY, Site
from .weights import MAX_COMBINATIONS

# For each weight, the nearest of the reference's that are tried in its place.
MAX_SOURCES = 3
# More suspect weights than this in one segment are no single mistake.
MAX_SUSPECTS = 4


def nearby_weights(fault: Fault) -> Iterator[Idea]:
    """A bare parameter in the port may be a layer of its own in the reference, or the reverse."""
    site, program = fault.site, fault.program
    if site is None or program is None:
        return
    suspects = _suspect_weights(fault, site, program)
    if len(suspects) > MAX_SUSPECTS:
        return
    for repair in _combinations(suspects)[:MAX_COMBINATIONS]:
        trial = fault.rerun(repair)
        if fault.repairs(trial):
            accounts = [account_for(site, op, repair[op], program.value(op)) for op in repair]
            message = "; ".join(account.message for account in accounts)
            yield Repair(trial, accounts[0].cause, message, next(iter(repair)).weight)


def _suspect_weights(fault: Fault, site: Site, program: Program) -> dict[Op, list[Array]]:
    """Each with the values of the reference's that it may need."""
    unmatched = _unmatched(site, _recent_layers(site))
    suspects = {}
    for op in weights_of(fault):
        sources = [weight for weight in unmatched if weight.size == size_of(op)][:MAX_SOURCES]
        if not sources:
            continue
        held = program.value(op)
        # The few reruns of a whole model are spent only on weights that look unloaded.
        may_be_wrong = op.weight not in site.modules.equals and not program.costly
        if may_be_wrong or never_loaded(op.weight, held):
            suspects[op] = list(_other_values(site, sources, held))
    return suspects


def _other_values(site: Site, sources: list[Weight], held: Array) -> Iterator[Array]:
    for source in map(site.read, sources):
        laid_out = None if source is None else next(layouts(source, held.shape), None)
        if laid_out is not None and not equal(laid_out, held):
            yield laid_out


def _combinations(suspects: dict[Op, list[Array]]) -> list[dict[Op, Array]]:
    """Every way to change some of them, those that change the fewest first."""
    repairs = []
    for chosen in itertools.product(*([None, *values] for values in suspects.values())):
        repair = {op: values for op, values in zip(suspects, chosen) if values is not None}
        if repair:
            repairs.append(repair)
    return sorted(repairs, key=len)


def unloaded_stand_in(fault: Fault, layer: str) -> Guess | None:
    """A step whose weight is still all ones or zeros does nothing, and so seems to be left out."""
    site = fault.site
    if site is None:
        return None
    unmatched = _unmatched(site, [layer])
    if not unmatched or _could_be_tried(fault, site, unmatched[0]):
        return None
    for weight in _stand_ins(fault, site, sizes={weight.size for weight in unmatched}):
        if message := never_loaded(weight.name, site.read_own(weight)):
            return Guess("weight-differs", f"{message} from the reference's {layer}")
    return None


def _could_be_tried(fault: Fault, site: Site, weight: Weight) -> bool:
    """If so, `nearby_weights` would have confirmed it."""
    program = fault.program
    return program is not None and not program.costly and site.read(weight) is not None


def _stand_ins(fault: Fault, site: Site, sizes: set[int]) -> Iterator[Weight]:
    """The candidate's weights at the fault that have one of these sizes, and no counterpart."""
    used = {op.weight for op in weights_of(fault)} or {w.name for w in site.layer.weights}
    for weight in site.modules.cand.weights:
        # Many a right port has a bias of zeros where the reference has none.
        fits = weight.name in used and weight.role != "bias" and weight.size in sizes
        if fits and _is_surplus(site, weight):
            yield weight


def _is_surplus(site: Site, weight: Weight) -> bool:
    """Whether the candidate has more weights with these values than the reference has."""
    equals = site.modules.equals
    sources = equals.get(weight.name)
    if not sources:
        return True
    copies = sum(others == sources for others in equals.values())
    return copies > len(sources)


def _recent_layers(site: Site) -> list[str]:
    """The reference's layers whose code ran last before the right value, the nearest first."""
    paths = []
    for activation in (site.activation, *site.before()[:NEARBY]):
        tap = activation.tap
        paths.append(tap.module if tap.edge == "out" else activation.enclosing)
    return list(dict.fromkeys(paths))


def _unmatched(site: Site, paths: list[str]) -> list[Weight]:
    """The weights of these layers whose values the candidate has nowhere."""
    weights: list[Weight] = []
    for path in paths:
        weights += site.modules.ref.by_path[path].weights
    return [w for w in weights if "float" in w.dtype and w.name not in site.copied_weights]
