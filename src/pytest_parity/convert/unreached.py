"""Pairs the layers that no run reached, and whose names differ, by their place and their build."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

from ..backends.layout import Unit
from ..core.modules import ancestors
from ..core.names import pattern
from ..core.terms import Term
from ..weights.live import Live
from ..weights.models.pair_units import Group, pair_units
from ..weights.models.unit_graph import UnitGraph
from .guesses import SharedModules


def unreached_pairs(
    source: Live, target: Live, left: Group, settled: Mapping[str, Term | None]
) -> Iterator[tuple[Unit, Unit]]:
    """`left` has the units of both sides that are still free."""
    if not (left.sources and left.targets):
        return
    graphs = UnitGraph(source.units), UnitGraph(target.units)
    transformed = _transformed_jobs(target, settled)
    for place in _by_place(left, SharedModules(_settled_pairs(source, target, settled))):
        for alike in _built_alike(place, source, target):
            for group in pair_units(graphs, alike.sources, alike.targets):
                # No run will check this, so the order of declaration is too weak a sign.
                if not group.is_pair or group.evidence == "order":
                    continue
                (origin,), (unit,) = group.sides
                if _job(unit) not in transformed and _has_a_sure_layout(origin, unit):
                    yield origin, unit


def _settled_pairs(source: Live, target: Live, settled: Mapping[str, Term | None]) -> list[Group]:
    holders = {weight.name: unit for unit in source.units for weight in unit.weights}
    pairs = []
    for unit in target.units:
        term = settled.get(unit.main.weight.name)
        if term is not None and term.sources:
            pairs.append(Group([holders[term.sources[0]]], [unit]))
    return pairs


def _by_place(left: Group, modules: SharedModules) -> list[Group]:
    places: dict[Hashable, Group] = defaultdict(lambda: Group([], []))
    for unit in left.sources:
        places[modules.around(unit.name, "source")].sources.append(unit)
    for unit in left.targets:
        places[modules.around(unit.name, "target")].targets.append(unit)
    return list(places.values())


def _built_alike(place: Group, source: Live, target: Live) -> list[Group]:
    """All that is left in a place, if both sides have the same; or else the branches that do.

    One layer of the right shape proves nothing: a pooler has that of a layer in another head.
    """
    if _build(place.sources) == _build(place.targets):
        return [place]
    by_build: dict[Hashable, Group] = defaultdict(lambda: Group([], []))
    for branch in _branches(place.sources, source):
        by_build[_build(branch)].sources.extend(branch)
    for branch in _branches(place.targets, target):
        by_build[_build(branch)].targets.extend(branch)
    return [group for group in by_build.values() if group.is_even]


def _build(units: list[Unit]) -> Hashable:
    return frozenset(Counter(unit.signature for unit in units).items())


def _branches(units: list[Unit], model: Live) -> list[list[Unit]]:
    """By the outermost module that holds no other weights."""
    among = set(units)
    others = (unit for unit in model.units if unit not in among and not unit.main.weight.buffer)
    holding_others = {path for unit in others for path in ancestors(unit.name)}
    branches = defaultdict(list)
    for unit in units:
        own = [path for path in ancestors(unit.name) if path not in holding_others]
        branches[own[-1] if own else unit.name].append(unit)
    return list(branches.values())


def _transformed_jobs(target: Live, settled: Mapping[str, Term | None]) -> set[Hashable]:
    """Where the layers that ran needed more than a copy, such as RoPE's order, so may the rest."""
    jobs = set()
    for unit in target.units:
        term = settled.get(unit.main.weight.name)
        if term is None:
            continue
        labels = {step.how for step in term.walk() if step.op == "label"}
        if labels - {"fold weight norm"}:
            jobs.add(_job(unit))
    return jobs


def _job(unit: Unit) -> Hashable:
    """All norms of a class have one job. That of another layer goes by its own name."""
    if unit.kind == "norm":
        return unit.layer.type
    return unit.layer.type, pattern(unit.alias.rpartition(".")[2])


def _has_a_sure_layout(source: Unit, target: Unit) -> bool:
    if source.flattens != target.flattens:  # the channels may be last on one side only
        return False
    # A bare weight has no layout, so only its shape tells its axes apart.
    shape = target.main.shape
    return target.kind != "other" or len(set(shape)) == len(shape)
