"""Why a transfer is refused, with the rules that would settle it; and what else to know of one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..backends.layout import Unit
from ..core.modules import Weight
from ..core.names import affinity, words
from ..phrases import LISTED, listed
from .guesses import Fusion, Places, fusions
from .mapping import WeightMap
from .rules import FORMS, describe


@dataclass
class _Ambiguity:
    reason: str
    rules: dict[str | None, str] = field(default_factory=dict)
    covers: set[Weight] = field(default_factory=set)


def is_bookkeeping(weight: Weight) -> bool:
    """A buffer that a model makes for itself, which a port need not have."""
    return weight.buffer and (not weight.persistent or weight.role == "num_batches_tracked")


def refusal(found: WeightMap) -> str | None:
    places = Places(found.groups)
    fused = list(fusions(found.groups, places))
    taken = {unit for fusion in fused for unit in fusion.units}
    ambiguities = [*_fused(fused), *_ambiguous(found, places, taken), *_layouts(found)]
    covered = {weight for ambiguity in ambiguities for weight in ambiguity.covers}
    # A mask or a table of positions with no counterpart is one that the model makes for itself.
    units = found.source.units + found.target.units
    covered |= {w for w in _weights([unit for unit in units if unit.kind == "other"]) if w.buffer}
    sources, targets = (
        [weight for weight in side if weight not in covered and not is_bookkeeping(weight)]
        for side in (found.unpaired_sources, found.unpaired_targets)
    )
    ambiguities += _unpaired(found, places, sources, targets)
    if not ambiguities:
        return None
    lines = ["transfer is not sure of every weight, so it has written none:"]
    lines += [f"  - {ambiguity.reason}" for ambiguity in ambiguities]
    rules = [
        f"      {key!r}: {text},"
        for ambiguity in ambiguities
        for key, text in ambiguity.rules.items()
    ]
    if rules:
        lines += ["Check these guesses, correct them, and add them:", "  rules={", *rules, "  }"]
    else:
        lines += [f"Add rules=, a dict of {FORMS}"]
    return "\n".join(lines)


def _listed(names: list[str]) -> str:
    leaves = {name.rpartition(".")[2] for name in names}
    if len(names) > LISTED and leaves == {"num_batches_tracked"}:
        return "the batch norms' num_batches_tracked"
    return listed(names)


def _weights(units: list[Unit]) -> set[Weight]:
    return {slot.weight for unit in units for slot in unit.slots.values()}


def _fused(fused: list[Fusion]) -> Iterator[_Ambiguity]:
    for in_target, side in ((True, "target"), (False, "source")):
        if not (alike := [fusion for fusion in fused if fusion.in_target == in_target]):
            continue
        ambiguity = _Ambiguity(
            f"the {side}'s {_listed([fusion.whole.name for fusion in alike])} may be fused from "
            f"layers such as {_listed([unit.name for unit in alike[0].parts])}; the guess is that "
            "they lie end to end in that order, not head by head" + " (np is numpy)" * in_target
        )
        for target, sources, function in (rule for fusion in alike for rule in fusion.rules()):
            ambiguity.rules[target.weight.name] = (
                f"({[s.weight.name for s in sources]}, {function})"
            )
            ambiguity.covers |= {slot.weight for slot in (target, *sources)}
        yield ambiguity


def _ambiguous(found: WeightMap, places: Places, taken: set[Unit]) -> Iterator[_Ambiguity]:
    for group in found.groups:
        sources, targets = ([unit for unit in side if unit not in taken] for side in group.sides)
        if group.is_pair or not (sources and targets) or is_bookkeeping(targets[0].main.weight):
            continue
        left, right = (_listed([unit.name for unit in side]) for side in (sources, targets))
        pairs = list(places.pairs(sources, targets))
        why = "differ in number" if len(sources) != len(targets) else "remain beside those"
        why = "lie on parallel branches" if group.is_even else why
        yield _Ambiguity(
            f"layers of one shape ({describe(targets[0])}) {why}, and their names do not "
            f"say which is which: the target's {right}; the source's {left}",
            dict(_rule(source, target) for source, target in pairs),
            _weights([unit for pair in pairs for unit in pair]),
        )


def _rule(source: Unit, target: Unit) -> tuple[str, str]:
    if source.part or target.part:  # a fused weight belongs to several units
        return target.name, repr(source.name)
    return target.main.weight.name, repr(source.main.weight.name)


def _layouts(found: WeightMap) -> Iterator[_Ambiguity]:
    """Pairs that are sure, but whose layout the layers' types do not settle."""
    if found.source.model.backend.name == found.target.model.backend.name:
        return
    for group in found.groups:
        if not group.is_pair or group.targets[0].main.weight.name in found.ruling.links:
            continue
        (source,), (target,) = group.sides
        left, right, shape = source.main.weight, target.main.weight, target.main.shape
        square = target.kind == "other" and len(shape) == 2 and shape[0] == shape[1]
        if square and group.evidence != "rule" and not is_bookkeeping(right):
            yield _Ambiguity(
                f"{right.name} is square and its layer is not a standard one, so it may or may "
                f"not be the transpose of {left.name}",
                {right.name: f"([{left.name!r}], lambda w: w)"},
            )
        if channels := source.flattens or target.flattens:
            outputs = shape[0]
            function = (
                f"w.reshape({outputs}, {channels}, -1).T.reshape(-1, {outputs})"
                if target.flattens
                else f"w.reshape(-1, {channels}, {outputs}).T.reshape({outputs}, -1)"
            )
            yield _Ambiguity(
                f"{right.name} follows a flatten, which is channels-last in Keras and Flax; if "
                "torch's is channels-first it needs the rule below, and if not, "
                f"{right.name!r}: {left.name!r}",
                {right.name: f"([{left.name!r}], lambda w: {function})"},
            )


def _unpaired(
    found: WeightMap, places: Places, sources: list[Weight], targets: list[Weight]
) -> Iterator[_Ambiguity]:
    guessed = dict(_lookalikes(places, sources, targets))
    rules: dict[str | None, str] = {
        target.name: f"([{source.name!r}], lambda w: {_reshaping(source.shape, target.shape)})"
        for target, source in guessed.items()
    }
    unmatched = [weight.name for weight in sources if weight not in guessed.values()]
    unfilled = [weight.name for weight in targets if weight not in guessed]
    # With weights left on both sides, some probably belong together, and None would lose them.
    if targets:
        yield _Ambiguity(
            f"nothing in the source surely fits the target's {_about(found.target.units, targets)} "
            "(a rule of None keeps a weight as it is)",
            rules | dict.fromkeys([] if unmatched else unfilled, "None"),
        )
    if sources:
        yield _Ambiguity(
            f"nothing in the target surely takes the source's {_about(found.source.units, sources)}"
            " (list under None the weights to drop)",
            {None: repr(unmatched)} if unmatched and not unfilled else {},
        )


def _lookalikes(
    places: Places, sources: list[Weight], targets: list[Weight]
) -> Iterator[tuple[Weight, Weight]]:
    """Each target with the source in its place whose shape fits, if neither has a rival."""
    homes = {source: places.of(source.name, 0) for source in sources}
    scores: dict[tuple[Weight, Weight], int] = {}
    by_target, by_source = defaultdict(list), defaultdict(list)
    for target in targets:
        home = places.of(target.name, 1)
        for source in sources:
            if homes[source] == home and _reshaping(source.shape, target.shape):
                scores[target, source] = score = affinity(words(source.name), words(target.name))
                by_target[target].append(score)
                by_source[source].append(score)
    for (target, source), score in scores.items():
        if sum(rival >= score for rival in by_target[target] + by_source[source]) == 2:
            yield target, source


def _reshaping(shape: tuple[int, ...], target: tuple[int, ...]) -> str | None:
    if target in (shape, shape[::-1]):
        return "w" if shape == target else "w.T"
    squeezed = [[n for n in each if n != 1] for each in (shape, target)]
    return f"w.reshape({target})" if squeezed[0] == squeezed[1] else None


def _about(units: list[Unit], weights: list[Weight]) -> str:
    kinds = {slot.weight: unit.kind for unit in units for slot in unit.slots.values()}
    return _listed([f"{w.name} ({kinds[w]}, {w.shape})".replace("other, ", "") for w in weights])


def notes(found: WeightMap) -> list[str]:
    said = []
    for text, names in (
        ("not copied", [weight.name for weight in found.unpaired_sources]),
        ("left as they were", [weight.name for weight in found.unpaired_targets]),
        ("dropped by a rule", sorted(found.ruling.dropped)),
        ("kept by a rule", sorted(found.ruling.kept)),
        (
            "cast to another dtype",
            [n for n, link in found.links.items() if _is_cast(link.target, link.sources)],
        ),
    ):
        said += [f"{len(names)} {text}: {_listed(names)}"] * bool(names)
    unlike: dict[tuple[float, float], list[str]] = {}
    for group in found.groups:
        if group.is_pair:
            left, right = (_epsilon(side[0]) for side in group.sides)
            if left and right and not math.isclose(left, right, rel_tol=1e-6):
                unlike.setdefault((left, right), []).append(group.targets[0].name)
    return said + [
        f"epsilon is {left:g} in the source, but {right:g} in the target's {_listed(names)}"
        for (left, right), names in unlike.items()
    ]


def _is_cast(target: Weight, sources: tuple[Weight, ...]) -> bool:
    return any(source.dtype != target.dtype for source in sources)


def _epsilon(unit: Unit) -> float | None:
    value = unit.layer.settings.get("eps", unit.layer.settings.get("epsilon"))
    return value if isinstance(value, float) else None
