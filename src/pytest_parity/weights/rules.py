"""The `rules` that a user gives for the weights that cannot be worked out."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..backends.layout import Slot, Unit
from ..core.modules import Weight, ancestors
from ..core.names import named_by
from ..errors import UsageError, suggest
from .links import Link, Piece, links_of, pieces_of
from .live import Live
from .structure import Group

Rules = Mapping[Any, Any]

FORMS = "{target: source}, {target: (sources, function)}, {target: None} or {None: sources}"


@dataclass
class Ruling:
    links: dict[str, Link] = field(default_factory=dict)
    pinned: list[Group] = field(default_factory=list)
    kept: set[str] = field(default_factory=set)
    """Weights of the target to leave as they are."""
    dropped: set[str] = field(default_factory=set)
    """Weights of the source that nothing needs."""


def parse_rules(rules: Rules | None) -> list[tuple[str | None, list[str], Any]]:
    """Each rule as its target, its sources, and its function or None."""
    if not isinstance(rules or {}, Mapping):
        raise UsageError(f"rules is a {type(rules).__name__}; give a dict of {FORMS}")
    parsed = []
    for target, value in (rules or {}).items():
        with_function = isinstance(value, (tuple, list)) and len(value) == 2 and callable(value[1])
        given, function = value if with_function else (value, None)
        sources = list(given) if isinstance(given, (tuple, list)) else [given] * (given is not None)
        plain = function or target is None or value is None or len(sources) == 1
        if not plain or not all(isinstance(name, str) for name in (target or "", *sources)):
            raise UsageError(f"the rule for {target!r} is not one of {FORMS}")
        parsed.append((target, sources, function))
    return parsed


def expanded(
    rules: Rules | None, targets: Iterable[str]
) -> list[tuple[str | None, list[str], Any]]:
    """With a rule for each target that a pattern fits. A `*` in its sources gets the same text."""
    weights = list(targets)
    layers = list(dict.fromkeys(above for name in weights for above in ancestors(name)))
    found = []
    for name, sources, function in parse_rules(rules):
        if name is None or "*" not in name or not (sources or function):
            found.append((name, sources, function))
            continue
        if any(each.count("*") not in (0, name.count("*")) for each in sources):
            raise UsageError(f"rules: give each source of {name!r} as many * as it has, or none")
        fits = re.compile("(.+?)".join(map(re.escape, name.split("*")))).fullmatch
        hits = list(filter(None, map(fits, weights))) or list(filter(None, map(fits, layers)))
        if not hits:
            raise UsageError(f"rules: no weight or layer fits {name!r}; {suggest(name, weights)}")
        found += [
            (hit[0], [_filled(each, hit.groups()) for each in sources], function) for hit in hits
        ]
    return found


def _filled(pattern: str, texts: Sequence[str]) -> str:
    first, *rest = pattern.split("*")
    return first + "".join(text + after for text, after in zip(texts, rest))


def apply_rules(rules: Rules | None, source: Live, target: Live) -> Ruling:
    ruling = Ruling()
    for name, sources, function in expanded(rules, target.weights):
        if name is None:
            ruling.dropped |= {weight for glob in sources for weight in _matching(source, glob)}
        elif not sources and not function:
            ruling.kept |= set(_matching(target, name))
        elif function or not (layer := _unit_named(target, name)):
            weights = tuple(_weight(source, each) for each in sources)
            _link(ruling, source, weights, target, _weight(target, name), function)
        else:
            _pin_layers(ruling, _unit_named(source, sources[0]), layer, sources[0], source)
    return ruling


def _matching(model: Live, glob: str) -> list[str]:
    found = [name for name in model.weights if named_by(name, [glob])]
    return found or [_weight(model, glob).name]


def _weight(model: Live, name: str) -> Weight:
    return model.weights[spelling_of(name, model.weights, f"the {model.label} has no weight")]


def spelling_of(name: str, known: Collection[str], problem: str) -> str:
    dotted = name.removesuffix(":0").replace("/", ".")
    # Keras's own paths start with the model's name.
    for spelling in (name, dotted, dotted.partition(".")[2] if "/" in name else name):
        if spelling in known:
            return spelling
    raise UsageError(f"rules: {problem} {name!r}; {suggest(name, known)}")


def _unit_named(model: Live, name: str) -> Unit | None:
    found = [unit for unit in model.units if unit.name == name] or [
        unit for unit in model.units if unit.name.startswith(f"{name}.")
    ]
    return found[0] if len(found) == 1 and name not in model.weights else None


def _pin_layers(ruling: Ruling, source: Unit | None, target: Unit, name: str, model: Live) -> None:
    if source is None:
        known = (unit.name for unit in model.units)
        raise UsageError(f"rules: the {model.label} has no layer {name!r}; {suggest(name, known)}")
    if source.signature != target.signature:
        raise UsageError(
            f"rules: {target.name!r} ({describe(target)}) cannot take the weights of {name!r} "
            f"({describe(source)}); give each weight a rule with a function"
        )
    ruling.pinned.append(Group([source], [target], "rule"))


def describe(unit: Unit) -> str:
    kind = unit.layer.type if unit.kind == "other" else unit.kind
    return f"{kind}, {unit.main.weight.shape}"


def _owner(model: Live, weight: Weight) -> Unit | None:
    found = [u for u in model.units if any(slot.weight == weight for slot in u.slots.values())]
    return found[0] if len(found) == 1 else None


def _link(
    ruling: Ruling,
    source: Live,
    sources: tuple[Weight, ...],
    target: Live,
    weight: Weight,
    function: Any,
) -> None:
    owners = {_owner(source, each) for each in sources}
    left, right = owners.pop() if len(owners) == 1 else None, _owner(target, weight)
    link = None
    if left and right and left.signature == right.signature:
        link = links_of((piece, "rule") for piece in pieces_of(left, right)).get(weight.name)
        taken = {unit for group in ruling.pinned for side in group.sides for unit in side}
        if not taken & {left, right}:  # the bias follows its kernel
            ruling.pinned.append(Group([left], [right], "rule"))
    if function:
        link = Link(weight, sources, "rule", function=function)
    elif link is None or sources[0] not in link.sources:
        link = _as_it_is(sources[0], weight, left, right)
    ruling.links[weight.name] = link


def _as_it_is(source: Weight, target: Weight, *units: Unit | None) -> Link:
    ends = [Slot(source), Slot(target)]
    if all(unit and unit.kind != "other" for unit in units):  # both layouts are known
        for side, unit in enumerate(filter(None, units)):
            own = [slot for slot in unit.slots.values() if slot.weight == ends[side].weight]
            ends[side] = own[0] if len(own) == 1 else ends[side]
    if ends[0].shape != ends[1].shape:
        raise UsageError(
            f"rules: {target.name!r} {target.shape} cannot be copied from {source.name!r} "
            f"{source.shape}; say how, as in {target.name!r}: ([{source.name!r}], lambda w: w.T)"
        )
    return Link(target, (source,), "rule", (Piece(ends[1], (ends[0],)),))
