"""Why a transfer is refused, with the rules that would settle it; and what else to know of one."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ..backends.layout import Unit
from ..core.modules import Weight
from ..core.names import affinity, numbers, pattern, words
from ..phrases import LISTED, listed
from .guesses import Fusion, Places, fusions
from .mapping import WeightMap
from .outlines import are_twins, mismatch, untying
from .rules import FORMS, describe

REASONS = 4


@dataclass
class _Ambiguity:
    reason: str
    rules: dict[str, str] = field(default_factory=dict)
    covers: set[Weight] = field(default_factory=set)


def is_bookkeeping(weight: Weight) -> bool:
    """A buffer that a model makes for itself, which a port need not have."""
    return weight.buffer and (not weight.persistent or weight.role == "num_batches_tracked")


def refusal(found: WeightMap, how_to_run: str) -> str | None:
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
    if why := mismatch(found.source, found.target):
        return f"transfer has written nothing, as {why}; build the target with the source's sizes"
    reasons = [*{pattern(each.reason): each.reason for each in ambiguities[::-1]}.values()][::-1]
    lines = ["transfer is not sure of every weight, so it has written none:"]
    lines += [f"  - {reason}" for reason in reasons[:REASONS]]
    lines += [f"  - and {len(reasons) - REASONS} more such"] * (len(reasons) > REASONS)
    lines.append(how_to_run)
    guesses = _folded({k: v for each in ambiguities for k, v in each.rules.items()}, found)
    if not guesses:
        return "\n".join([*lines, f"Or add rules=, a dict of {FORMS}"])
    rules = [f"      {key!r}: {text}," for key, text in guesses.items()]
    warning = "Or correct and add these guesses, which nothing has checked:"
    return "\n".join([*lines, warning, "  rules={", *rules, "  }"])


def _folded(rules: dict[str, str], found: WeightMap) -> dict[str, str]:
    """One pattern in the place of the same rule for each block, if it fits no other weight."""
    names = [*found.target.weights, *(unit.name for unit in found.target.units)]
    folded: dict[str, str] = {}
    for name, text in rules.items():
        number = re.search(r"(?<![^._])\d+(?=\.)", name)
        general = name, text
        if number and "*" not in name:
            before, after = name[: number.start()], name[number.end() :]
            starred = re.sub(rf"'([^' ,]*?)(?<![^._']){number[0]}(?=\.)", r"'\1*", text)
            each = [
                n[len(before) : -len(after)] for n in names if fnmatchcase(n, f"{before}*{after}")
            ]
            same = all(
                rules.get(before + n + after) == re.sub(r"\*(?=\.)", n, starred) for n in each
            )
            general = (f"{before}*{after}", starred) if same and len(each) > 1 else general
        folded[general[0]] = general[1]
    return folded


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
            "they lie end to end in that order, not head by head, with RoPE's rows as they are"
            + " (np is numpy)"
            * in_target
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
    """Leaving a weight random, or dropping one, is never suggested: it may well be used."""
    guessed = dict(_lookalikes(places, sources, targets))
    # A layer that the source uses in two places may be two in the target.
    linked = {
        link.target: link.sources[0] for link in found.links.values() if len(link.sources) == 1
    }
    twins = {
        each: source
        for target in targets
        for other, source in linked.items()
        if target not in guessed and are_twins(other, target) and not numbers(target.name)
        for each in (other, target)
    }
    rules = {
        target.name: f"([{source.name!r}], lambda w: {_reshaping(source.shape, target.shape)})"
        for target, source in guessed.items()
    } | {target.name: repr(source.name) for target, source in twins.items()}
    if targets:
        tied = "; the source may use one layer where the target has two" * bool(twins)
        about = _about(found.target.units, targets)
        yield _Ambiguity(f"nothing in the source surely fits the target's {about}{tied}", rules)
    if sources:
        about = _about(found.source.units, sources)
        yield _Ambiguity(f"nothing in the target surely takes the source's {about}{untying(found)}")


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
    def saved(weight: Weight) -> bool:
        return weight.persistent or not found.checked  # a run has shown that the others are right

    said = []
    for text, names in (
        ("not copied", [w.name for w in found.unpaired_sources if saved(w)]),
        ("left as they were", [w.name for w in found.unpaired_targets if saved(w)]),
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
